//! Starts `-- COMMAND`, holding it between fork and exec until it can be traced from its first instruction.

use std::{
    ffi::OsString,
    fs::File,
    io::{self, PipeWriter, Read, Write},
    os::{
        fd::AsRawFd,
        unix::process::{CommandExt, ExitStatusExt},
    },
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus},
    thread::{self, JoinHandle},
};

use anyhow::{Context, Result, anyhow};
use nix::{
    sys::signal::{Signal, kill},
    unistd::{Pid, getpgrp, tcgetpgrp},
};

use crate::{runtime::Flaw, text::printable};

/// If this is dropped, or the agent dies, the command does not start.
pub struct HeldCommand {
    pub pid: Pid,
    executable: PathBuf,
    /// The programs that it may come to run: its own and, in case that is a wrapper such as `env` or a shell, those
    /// that its first words name.
    pub programs: Vec<PathBuf>,
    gate: PipeWriter,
    spawning: JoinHandle<io::Result<Child>>,
}

pub struct RunningCommand {
    pub pid: Pid,
    child: Child,
}

impl HeldCommand {
    pub fn find(name: &OsString) -> Result<PathBuf> {
        which::which(name).map_err(|_| {
            anyhow!(
                "cannot run {}: not found, or not executable; check the path and PATH",
                printable(&name.to_string_lossy())
            )
        })
    }

    /// `environment` has the variables to set, or with no value to remove.
    pub fn fork(
        name: &OsString,
        arguments: &[OsString],
        environment: &[(String, Option<String>)],
    ) -> Result<Self> {
        let executable = Self::find(name)?;
        // Such a program may not live long enough to be looked at.
        if let Some(flaw) = Flaw::of_program(&executable) {
            log::warn!("{} {flaw}", printable(&executable.to_string_lossy()));
        }
        let mut command = Command::new(&executable);
        command.arg0(name).args(arguments);
        for (name, value) in environment {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        let (mut pid_reader, mut pid_writer) = io::pipe()?;
        let (mut gate_reader, gate) = io::pipe()?;
        let agents_end = gate.as_raw_fd();
        let wait_at_gate = move || {
            nix::unistd::close(agents_end)?;
            pid_writer.write_all(&Pid::this().as_raw().to_ne_bytes())?;
            gate_reader.read_exact(&mut [0])
        };
        #[expect(
            unsafe_code,
            reason = "std runs code between fork and exec no other way"
        )]
        // SAFETY: the closure makes system calls only, and neither allocates nor locks.
        unsafe {
            command.pre_exec(wait_at_gate);
        }
        // `spawn` returns only after the exec.
        let spawning = thread::spawn(move || command.spawn());
        let mut pid = [0; 4];
        pid_reader
            .read_exact(&mut pid)
            .context("cannot fork the command; check the limits on processes and memory")?;
        Ok(Self {
            pid: Pid::from_raw(i32::from_ne_bytes(pid)),
            programs: programs(&executable, arguments),
            executable,
            gate,
            spawning,
        })
    }

    pub fn release(mut self) -> Result<RunningCommand> {
        let shown = printable(&self.executable.to_string_lossy());
        self.gate
            .write_all(&[1])
            .with_context(|| format!("{shown} was killed before it started"))?;
        let spawned = self
            .spawning
            .join()
            .map_err(|_| anyhow!("cannot start {shown}"))?;
        Ok(RunningCommand {
            pid: self.pid,
            child: spawned.with_context(|| format!("cannot run {shown}"))?,
        })
    }
}

fn programs(executable: &Path, arguments: &[OsString]) -> Vec<PathBuf> {
    let words = arguments
        .iter()
        .filter_map(|argument| argument.to_str())
        .flat_map(|argument| argument.split([' ', '\n', ';', '\'', '"']));
    let named = words
        .filter(|word| !word.is_empty())
        .take(32)
        .filter_map(|word| which::which(word).ok());
    std::iter::once(executable.to_owned())
        .chain(named)
        .collect()
}

impl RunningCommand {
    pub fn status(&mut self) -> Result<Option<ExitStatus>> {
        self.child.try_wait().context("cannot wait for the command")
    }

    /// Passes on a signal that the agent got. A terminal's Ctrl-C has reached the command already, and many
    /// programs take a second one to mean "quit without cleaning up".
    pub fn pass_on(&self, signal: Signal) {
        let in_foreground =
            File::open("/dev/tty").is_ok_and(|terminal| tcgetpgrp(terminal) == Ok(getpgrp()));
        if signal != Signal::SIGINT || !in_foreground {
            let _ = kill(self.pid, signal);
        }
    }

    /// As a shell gives it; but a command that ends from the signal that stopped the agent has not failed.
    pub fn exit_code(status: ExitStatus, stopped_by: Option<Signal>) -> u8 {
        let code = status
            .code()
            .or(status.signal().map(|signal| 128 + signal))
            .unwrap_or(1);
        if stopped_by.is_some_and(|signal| code == 128 + signal as i32) {
            0
        } else {
            code as u8
        }
    }
}
