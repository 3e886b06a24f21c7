//! A cgroup of a test's own.

use std::{
    fs,
    path::{Path, PathBuf},
};

use crate::{Process, Program};

/// Declare it before the processes that join it: it can be removed only once they are gone.
pub struct Cgroup {
    directory: PathBuf,
}

impl Cgroup {
    pub fn create() -> Self {
        let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
        let mount = mounts
            .lines()
            .find_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
                [_, mount, "cgroup2", ..] => Some(mount),
                _ => None,
            });
        Self::below(Path::new(
            mount.expect("this test needs cgroup v2 to be mounted"),
        ))
    }

    pub fn child(&self) -> Self {
        Self::below(&self.directory)
    }

    pub fn child_named(&self, name: &str) -> Self {
        let directory = self.directory.join(name);
        fs::create_dir(&directory).unwrap();
        Self { directory }
    }

    pub fn path(&self) -> &str {
        self.directory.to_str().unwrap()
    }

    pub fn name(&self) -> &str {
        self.directory.file_name().unwrap().to_str().unwrap()
    }

    /// Runs `program` in this cgroup from its start.
    pub fn enter(&self, program: Program) -> Program {
        Program::shell(r#"echo $$ > "$CGROUP/cgroup.procs" && exec "$@""#)
            .env("CGROUP", self.path())
            .wrapping(program)
    }

    pub fn add(&self, process: &Process) {
        fs::write(
            self.directory.join("cgroup.procs"),
            process.pid().to_string(),
        )
        .unwrap();
    }

    pub fn below(parent: &Path) -> Self {
        let directory = tempfile::Builder::new()
            .prefix("kernspan-test-")
            .tempdir_in(parent);
        Self {
            directory: directory.expect("making a cgroup needs root").keep(),
        }
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.directory);
    }
}
