//! A container made as a runtime would make it, from namespaces and overlayfs, with no daemon.

use std::{
    fs,
    path::{Path, PathBuf},
};

use tempfile::TempDir;

use crate::{Process, Program, Runtime};

/// The layers are on different file systems, so that the overlay's inode numbers are not its files' own. The
/// directory in which the process was started becomes `/srv/work`.
const ENTER: &str = r#"
    set -e
    mkdir scratch; mount -t tmpfs scratch scratch; cd scratch
    mkdir base upper work root
    mount --bind "$BASE" base
    mount -t overlay image -o "lowerdir=$LAYER:base,upperdir=upper,workdir=work,xino=on" root
    mkdir -p root/proc root/host root/srv/work
    mount -t proc proc root/proc
    mount --bind .. root/srv/work
    pivot_root root root/host
    cd /srv/work
    exec "$@"
"#;

/// The scenarios application, under names that the host does not have.
pub struct Image {
    base: PathBuf,
    layer: TempDir,
    command: &'static [&'static str],
    /// The file that holds the runtime, from the container's root.
    pub runtime_file: PathBuf,
}

impl Image {
    /// Takes a Go variant that is static, or CPython on musl.
    pub fn of(runtime: Runtime) -> Self {
        let layer = tempfile::tempdir().unwrap();
        let add = |from: &Path, to: &str| {
            let to = layer.path().join(to);
            fs::create_dir_all(to.parent().unwrap()).unwrap();
            Process::complete(Program::new("cp").args(["-rL"]).args([from, &to])).assert_success();
        };
        let app = runtime.app();
        let folder = app.executable().parent().unwrap();
        let (base, command, runtime_file): (_, &[_], _) = match runtime {
            Runtime::Go(_) => {
                add(app.executable(), "app/server");
                (folder, &["/app/server"], "app/server".into())
            }
            Runtime::Python(_) => {
                add(
                    Path::new("/lib/ld-musl-x86_64.so.1"),
                    "lib/ld-musl-x86_64.so.1",
                );
                add(
                    &Path::new(env!("CARGO_MANIFEST_DIR")).join("apps/python"),
                    "app",
                );
                let prefix = folder.parent().unwrap();
                let library = Path::new("lib").join(libpython(prefix).file_name().unwrap());
                (prefix, &["/bin/python", "/app/scenarios.py"], library)
            }
        };
        Self {
            base: base.to_owned(),
            layer,
            command,
            runtime_file,
        }
    }

    /// The host's folder that is the image's top layer.
    pub fn layer(&self) -> &Path {
        self.layer.path()
    }

    /// Runs the application as pid 1, with mounts, a cgroup root and clocks of its own.
    pub fn container(&self) -> Program {
        Program::new("unshare")
            .args(["--mount", "--pid", "--cgroup", "--fork", "--kill-child"])
            .args(["--time", "--boottime=86400", "--monotonic=3600"])
            .wrapping(Program::shell(ENTER))
            .args(self.command)
            .env("PYTHONHOME", "/")
            .env("BASE", self.base.to_str().unwrap())
            .env("LAYER", self.layer().to_str().unwrap())
    }
}

/// The shared library of the CPython that is installed under `prefix`.
pub fn libpython(prefix: &Path) -> PathBuf {
    let mut files = fs::read_dir(prefix.join("lib")).unwrap().flatten();
    let found = files.find(|file| file.file_name().to_string_lossy().starts_with("libpython"));
    found.expect("this CPython has a shared library").path()
}

/// The pid of the program that `unshare --fork` has started.
pub fn forked_pid(unshare: &Process) -> u32 {
    let children = format!("/proc/{0}/task/{0}/children", unshare.pid());
    let pid = fs::read_to_string(children).unwrap();
    pid.trim().parse().unwrap()
}
