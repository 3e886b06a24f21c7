//! One boot of QEMU that runs one command.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use xshell::cmd;

use super::kernel::{Kernel, busybox};
use crate::host::Host;

/// How `timeout` exits when the time is up.
const TIMED_OUT: i32 = 124;

pub struct Job<'a> {
    pub command: Vec<String>,
    pub folder: PathBuf,
    pub variables: &'a [(&'a str, &'a Path)],
}

impl Job<'_> {
    fn script(&self) -> String {
        let mut words = vec![
            "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin".to_owned(),
            "HOME=/tmp".to_owned(),
        ];
        let variables = self.variables.iter();
        words.extend(variables.map(|(name, path)| format!("{name}={}", path.display())));
        words.extend_from_slice(&self.command);
        let words: Vec<_> = words.iter().map(|word| quote(word)).collect();
        let folder = quote(&self.folder.to_string_lossy());
        format!("cd {folder} && exec /usr/bin/env -i {}\n", words.join(" "))
    }
}

fn quote(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}

/// Runs `job` as the guest's root, and returns its exit status.
pub fn run(host: &Host, kernel: &Kernel, job: &Job, timeout_seconds: u32) -> Result<ExitCode> {
    host.apt_install(&["qemu-system-x86"])?;
    let scratch = host.sh.create_temp_dir()?;
    let _inside = host.sh.push_dir(scratch.path());
    write_initramfs(host, kernel, job)?;

    eprintln!("xtask: booting {}", kernel.image.display());
    let seconds = timeout_seconds.to_string();
    let share = "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap";
    let qemu = cmd!(host.sh, "timeout --foreground {seconds} qemu-system-x86_64")
        // Emulation behaves the same on every host, and needs no privilege.
        .args(["-accel", "tcg", "-smp", "2", "-m", "2G"])
        .args(["-nodefaults", "-display", "none", "-no-reboot"])
        .args(["-serial", "file:console", "-serial", "stdio"])
        .args(["-serial", "file:status", "-virtfs", share])
        .args(["-append", "console=ttyS0 quiet panic=-1 oops=panic"])
        .args(["-initrd", "initramfs", "-kernel"])
        .arg(&kernel.image);
    let ending = std::process::Command::from(qemu)
        .stdin(std::process::Stdio::null())
        .status()
        .context("cannot start QEMU")?;

    let read = |file| fs::read(scratch.path().join(file)).unwrap_or_default();
    if let Ok(status) = String::from_utf8_lossy(&read("status"))
        .trim()
        .parse::<u8>()
    {
        return Ok(status.into());
    }
    eprint!("{}", String::from_utf8_lossy(&read("console")));
    if ending.code() == Some(TIMED_OUT) {
        bail!("the guest was still running after {seconds} s; --timeout gives it longer");
    }
    bail!("the guest stopped before its command ended; its console is above")
}

/// Writes `initramfs` in the current folder.
fn write_initramfs(host: &Host, kernel: &Kernel, job: &Job) -> Result<()> {
    let sh = &host.sh;
    let busybox = busybox(host)?;
    sh.copy_file(&busybox, "busybox")?;
    sh.copy_file(host.workspace.join("xtask/src/vm/init.sh"), "init")?;
    sh.copy_file(host.workspace.join("xtask/src/vm/job.sh"), "job")?;
    sh.write_file("command", job.script())?;
    sh.create_dir("modules")?;
    let mut files = "busybox\ninit\njob\ncommand\nmodules\n".to_owned();
    for (order, module) in kernel.modules.iter().enumerate() {
        let name = module.file_name().unwrap_or_default().display();
        let file = format!("modules/{order:02}-{name}");
        sh.copy_file(module, &file)?;
        files += &format!("{file}\n");
    }
    cmd!(sh, "{busybox} cpio -o -H newc -R 0:0 -F initramfs")
        .stdin(files)
        .quiet()
        .run()?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arguments_reach_the_command_as_typed() {
        let awkward = "it's $HOME; `id` \"*\"\n\\";
        let job = Job {
            command: ["printf", "%s|", awkward, ""].map(str::to_owned).to_vec(),
            folder: "/".into(),
            variables: &[],
        };
        let (sh, script) = (xshell::Shell::new().unwrap(), job.script());
        let printed = cmd!(sh, "sh -c {script}").read().unwrap();
        assert_eq!(printed, format!("{awkward}||"));
    }
}
