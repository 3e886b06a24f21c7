//! The programs that tests run, and where they are kept.

use std::{
    env,
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
    process::Command,
};

/// A command line and its variables. Nothing but `PATH` is inherited, so that the developer's own
/// `OTEL_*` settings reach no test.
#[derive(Clone, Debug)]
pub struct Program {
    words: Vec<OsString>,
    variables: Vec<(OsString, OsString)>,
}

impl Program {
    pub fn new(executable: impl AsRef<OsStr>) -> Self {
        Self {
            words: vec![executable.as_ref().into()],
            variables: Vec::new(),
        }
    }

    pub fn kernspan() -> Self {
        assert!(
            nix::unistd::geteuid().is_root(),
            "the agent needs root: run `cargo xtask test`"
        );
        let default = || Path::new(env!("CARGO_MANIFEST_DIR")).join("../target/release/kernspan");
        Self::new(existing(variable("KERNSPAN_BIN").unwrap_or_else(default)))
    }

    /// A program in the cache that `cargo xtask test` fills.
    pub fn cached(path: &str) -> Self {
        let cache = variable("KERNSPAN_CACHE")
            .or_else(|| Some(variable("XDG_CACHE_HOME")?.join("kernspan")))
            .or_else(|| Some(variable("HOME")?.join(".cache/kernspan")))
            .expect("KERNSPAN_CACHE is not set: run `cargo xtask test`");
        Self::new(existing(cache.join(path)))
    }

    pub fn python(release: &str) -> Self {
        Self::cached(&format!("python-{release}/bin/python")).env("PYTHONDONTWRITEBYTECODE", "1")
    }

    /// A shell that runs `script`, in which `"$@"` is what [`Self::wrapping`] adds.
    pub fn shell(script: &str) -> Self {
        Self::new("sh").args(["-c", script, "sh"])
    }

    pub fn args(mut self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        self.words
            .extend(args.into_iter().map(|arg| arg.as_ref().into()));
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    /// Appends the command line of `inner`, which inherits its variables from this program.
    pub fn wrapping(mut self, inner: Self) -> Self {
        self.words.extend(inner.words);
        self.variables.extend(inner.variables);
        self
    }

    /// Names the program that the application's exec scenario turns into.
    pub fn with_successor(mut self, successor: Self) -> Self {
        self.variables.extend(successor.variables);
        self.variables.push((
            "APP_SUCCESSOR".into(),
            successor.words.join(OsStr::new("\n")),
        ));
        self
    }

    pub fn executable(&self) -> &Path {
        Path::new(&self.words[0])
    }

    pub(crate) fn command(&self) -> Command {
        let mut command = Command::new(self.executable());
        command
            .args(&self.words[1..])
            .env_clear()
            .envs(env::var_os("PATH").map(|path| ("PATH", path)))
            .envs(self.variables.iter().cloned());
        command
    }
}

/// One build of the scenarios application.
#[derive(Clone, Copy, Debug)]
pub enum Runtime {
    /// A variant, such as `stripped`.
    Go(&'static str),
    /// A release, such as `3.9`.
    Python(&'static str),
}

impl Runtime {
    pub fn app(self) -> Program {
        match self {
            Self::Go(variant) => Program::cached(&format!("go/{variant}/scenarios")),
            Self::Python(release) => Program::python(release).args([concat!(
                env!("CARGO_MANIFEST_DIR"),
                "/apps/python/scenarios.py"
            )]),
        }
    }

    /// The scenario of one span, named `control`, with one mark that must be found.
    pub fn control(self) -> &'static str {
        match self {
            Self::Go(_) => "control",
            Self::Python(_) => "oracle.control",
        }
    }

    /// The scenario of one span with one mark that may be missed.
    pub fn probe(self) -> &'static str {
        match self {
            Self::Go(_) => "probe",
            Self::Python(_) => "oracle.probe",
        }
    }

    /// The scenario that answers with the process's pid in its own namespace.
    pub fn own_pid(self) -> &'static str {
        match self {
            Self::Go(_) => "pid",
            Self::Python(_) => "os.getpid",
        }
    }
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name)
        .filter(|value| !value.is_empty())
        .map(PathBuf::from)
}

/// Absolute, because each process runs in a directory of its own.
fn existing(path: PathBuf) -> PathBuf {
    assert!(
        path.exists(),
        "{} is missing: run `cargo xtask test`",
        path.display()
    );
    std::path::absolute(path).unwrap()
}
