//! A Go toolchain that is recent enough for the test applications.

use std::path::PathBuf;

use anyhow::Result;
use xshell::{Cmd, cmd};

use super::python::conda_install;
use crate::host::Host;

/// Go 1.26: the release that the test applications are built with.
const MINOR_RELEASE: u32 = 26;

pub struct Go<'a> {
    host: &'a Host,
    goroot: PathBuf,
}

impl<'a> Go<'a> {
    /// The Go on PATH, or conda-forge's if that one is missing or too old.
    pub fn find(host: &'a Host) -> Result<Self> {
        let on_path = cmd!(host.sh, "go env GOVERSION GOROOT")
            .env("GOTOOLCHAIN", "local")
            .ignore_stderr()
            .read()
            .unwrap_or_default();
        let goroot = match on_path.split_once('\n') {
            Some((version, goroot)) if is_recent(version) => PathBuf::from(goroot),
            _ => {
                // The other variant of the package differs only in bringing a C compiler.
                let package = format!("go-nocgo=1.{MINOR_RELEASE}");
                let fill = |prefix: &_| conda_install(host, prefix, &[&package]);
                let prefix = host.cache.folder("go-toolchain", "Go", &package, fill)?;
                prefix.join("go")
            }
        };
        Ok(Self { host, goroot })
    }

    /// `go` with a subcommand, in the module at `folder`.
    pub fn command(&self, folder: impl AsRef<std::ffi::OsStr>, subcommand: &str) -> Cmd<'a> {
        let goroot = &self.goroot;
        cmd!(self.host.sh, "{goroot}/bin/go -C {folder} {subcommand}")
            .env_remove("GOROOT")
            .env("GOWORK", "off")
            .env("CGO_ENABLED", "0")
            // conda-forge's Go would look for conda's compiler.
            .env("CC", "cc")
    }

    /// `go build`, leaving out the commit, which would relink everything after each one.
    pub fn build(&self, folder: impl AsRef<std::ffi::OsStr>) -> Cmd<'a> {
        self.command(folder, "build").arg("-buildvcs=false")
    }

    pub fn gofmt(&self) -> Cmd<'a> {
        self.host.sh.cmd(self.goroot.join("bin/gofmt"))
    }
}

fn is_recent(version: &str) -> bool {
    version
        .strip_prefix("go1.")
        .and_then(|rest| rest.split(|c: char| !c.is_ascii_digit()).next())
        .and_then(|minor| minor.parse::<u32>().ok())
        .is_some_and(|minor| minor >= MINOR_RELEASE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn go_releases_compare_as_numbers() {
        assert!(["go1.26.8", "go1.27rc1", "go1.100"].map(is_recent) == [true; 3]);
        assert!(["go1.9", "go1.19.8", ""].map(is_recent) == [false; 3]);
    }
}
