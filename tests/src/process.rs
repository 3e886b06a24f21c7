//! A child process in a directory of its own, which dies when its handle is dropped.

use std::{
    fs::{self, File},
    io::Write,
    path::PathBuf,
    process::{Child, ExitStatus, Stdio},
    thread,
};

use nix::{
    sys::signal::{self, Signal},
    unistd::Pid,
};
use tempfile::TempDir;

use crate::{Program, wait_for};

pub struct Process {
    child: Child,
    program: Program,
    directory: TempDir,
    lines_read: usize,
    outlived: bool,
}

impl Process {
    pub fn spawn(program: Program) -> Self {
        let directory = tempfile::Builder::new().prefix("e2e-").tempdir().unwrap();
        let log = |name| File::create(directory.path().join(name)).unwrap();
        let child = program
            .command()
            .current_dir(&directory)
            .stdin(Stdio::piped())
            .stdout(log("stdout"))
            .stderr(log("stderr"))
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {program:?}: {error}"));
        Self {
            child,
            program,
            directory,
            lines_read: 0,
            outlived: false,
        }
    }

    /// Starts an application, and waits until it says that it is ready.
    pub fn start(program: Program) -> Self {
        let mut process = Self::spawn(program);
        process.expect_ready();
        process
    }

    /// Runs a program to its end, with no input.
    pub fn complete(program: Program) -> Exit {
        Self::spawn(program).finish()
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// The full path of `name` in the working directory.
    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().canonicalize().unwrap().join(name)
    }

    pub fn stdout(&self) -> String {
        self.read("stdout")
    }

    pub fn stderr(&self) -> String {
        self.read("stderr")
    }

    pub fn send(&mut self, line: &str) {
        let input = self.child.stdin.as_mut().expect("the input is open");
        input
            .write_all(format!("{line}\n").as_bytes())
            .expect("the process reads its input");
    }

    pub fn expect_ready(&mut self) {
        assert_eq!(self.next_line(), "ready");
    }

    /// Has the application run a scenario, and returns its answer.
    pub fn run(&mut self, scenario: &str) -> String {
        self.send(scenario);
        let line = self.next_line();
        let answer = line.strip_prefix("done");
        answer
            .unwrap_or_else(|| panic!("{scenario} answered {line:?}"))
            .trim()
            .to_owned()
    }

    /// Like [`wait_for`], but fails at once if the process ends first.
    #[track_caller]
    pub fn wait_for<T>(&mut self, what: &str, mut attempt: impl FnMut(&Self) -> Option<T>) -> T {
        wait_for(what, || {
            let running = self.outlived || self.is_running();
            let value = attempt(self);
            assert!(
                running || value.is_some(),
                "the process ended before {what}"
            );
            value
        })
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn signal(&mut self, signal: Signal) {
        assert!(self.is_running(), "the process ended before {signal}");
        signal::kill(Pid::from_raw(self.pid().cast_signed()), signal).unwrap();
    }

    /// The handle then stands for the descendants, which share the streams.
    pub fn kill_leaving_descendants(&mut self) {
        self.signal(Signal::SIGKILL);
        self.wait();
        self.outlived = true;
    }

    /// Closes the input, on which applications exit, and waits for the end.
    pub fn finish(&mut self) -> Exit {
        self.close_input();
        self.wait()
    }

    pub fn close_input(&mut self) {
        self.child.stdin = None;
    }

    pub fn wait(&mut self) -> Exit {
        let status = wait_for("the process to end", || self.child.try_wait().unwrap());
        let (stdout, stderr) = (self.stdout(), self.stderr());
        assert!(!stderr.contains("panicked"), "the process panicked");
        Exit {
            status,
            stdout,
            stderr,
        }
    }

    fn next_line(&mut self) -> String {
        let line = self.wait_for("a line of output", |process| {
            let output = process.stdout();
            let line = output.split_inclusive('\n').nth(process.lines_read)?;
            line.strip_suffix('\n').map(str::to_owned)
        });
        self.lines_read += 1;
        line
    }

    fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap_or_default()).into_owned()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if thread::panicking() {
            eprintln!("--- {:?}\n{}", self.program, self.stderr());
        }
    }
}

#[derive(Debug)]
pub struct Exit {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Exit {
    #[track_caller]
    pub fn assert_success(&self) -> &Self {
        assert!(self.status.success(), "{self:#?}");
        self
    }

    /// The process chose a non-zero status: no signal ended it.
    #[track_caller]
    pub fn assert_failure(&self) -> &Self {
        assert!(
            self.status.code().is_some_and(|code| code != 0),
            "{self:#?}"
        );
        self
    }

    /// One line of either stream holds all of `words`, in any letter case.
    #[track_caller]
    pub fn assert_says(&self, words: &[&str]) -> &Self {
        let mut lines = self
            .stdout
            .lines()
            .chain(self.stderr.lines())
            .map(str::to_lowercase);
        let said = lines.any(|line| words.iter().all(|word| line.contains(&word.to_lowercase())));
        assert!(said, "no line holds {words:?}: {self:#?}");
        self
    }
}
