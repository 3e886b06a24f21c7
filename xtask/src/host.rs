//! The machine that the tasks run on: its shell, its packages and its root account.

use std::cell::Cell;
use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Cmd, Shell, cmd};

use crate::cache::Cache;

pub struct Host {
    /// Runs commands in `workspace`.
    pub sh: Shell,
    pub workspace: PathBuf,
    pub cache: Cache,
    apt_is_updated: Cell<bool>,
}

impl Host {
    pub fn new() -> Result<Self> {
        // Read at run time: checkouts that share a target directory share this binary.
        let manifest = variable("CARGO_MANIFEST_DIR").context("run this as `cargo xtask`")?;
        let workspace = manifest.parent().context("xtask is in no workspace")?;
        let sh = Shell::new()?;
        if let Some(target) = variable("CARGO_TARGET_DIR") {
            // A relative one must keep its meaning after the change of directory.
            sh.set_var("CARGO_TARGET_DIR", std::path::absolute(target)?);
        }
        sh.change_dir(workspace);
        Ok(Self {
            sh,
            workspace: workspace.to_owned(),
            cache: Cache::open()?,
            apt_is_updated: Cell::new(false),
        })
    }

    /// Cargo, without the variables that describe xtask's own package. Some build scripts watch
    /// them, and would run again whenever a task and a plain `cargo build` take turns.
    pub fn cargo(&self) -> Cmd<'_> {
        env::vars_os()
            .filter_map(|(name, _)| name.into_string().ok())
            .filter(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
            .fold(self.sh.cmd("cargo"), Cmd::env_remove)
    }

    /// A command that takes `NAME=value` arguments and then a program, and runs that as root.
    pub fn as_root(&self, purpose: &str) -> Result<Cmd<'_>> {
        if cmd!(self.sh, "id -u").read()? == "0" {
            return Ok(self.sh.cmd("env"));
        }
        ensure!(
            succeeds(cmd!(self.sh, "sudo --version")),
            "root is needed to {purpose}, and there is no sudo: install it, or run this as root"
        );
        eprintln!("xtask: using sudo to {purpose}");
        Ok(cmd!(self.sh, "sudo env"))
    }

    /// Installs those of `packages` that are missing.
    pub fn apt_install(&self, packages: &[&str]) -> Result<()> {
        let missing: Vec<_> = packages
            .iter()
            .copied()
            .filter(|package| !self.has_package(package))
            .collect();
        if missing.is_empty() {
            return Ok(());
        }
        let names = missing.join(" ");
        eprintln!("xtask: installing system packages with apt-get: {names}");
        self.apt_update()
            .with_context(|| format!("cannot install {names}"))?;
        self.as_root("install packages")?
            .args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "install"])
            .args(["--yes", "--quiet", "--no-install-recommends"])
            .args(missing)
            .run()?;
        Ok(())
    }

    /// Refreshes apt's lists, once a run: a new machine has none, and old ones name packages that
    /// the archive has dropped.
    pub fn apt_update(&self) -> Result<()> {
        if !self.apt_is_updated.replace(true) {
            ensure!(
                succeeds(cmd!(self.sh, "apt-get --version")),
                "there is no apt-get: this task needs Debian or Ubuntu"
            );
            self.as_root("update apt's package lists")?
                .args(["apt-get", "update", "--quiet"])
                .run()?;
        }
        Ok(())
    }

    fn has_package(&self, package: &str) -> bool {
        let format = "--showformat=${db:Status-Status}";
        cmd!(self.sh, "dpkg-query --show {format} {package}")
            .ignore_stderr()
            .read()
            .is_ok_and(|status| status.starts_with("installed"))
    }

    /// The workspace's files that match any of Git's `patterns`, committed or not yet.
    pub fn sources(&self, patterns: &[&str]) -> Result<Vec<String>> {
        let list = cmd!(self.sh, "git ls-files -z -co --exclude-standard --")
            .args(patterns)
            .read()?;
        Ok(list
            .split_terminator('\0')
            .filter(|file| self.sh.path_exists(Path::new(file)))
            .map(str::to_owned)
            .collect())
    }
}

/// The path in an environment variable, unless it is unset or empty.
pub fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name)
        .filter(|value| !value.is_empty())
        .map(PathBuf::from)
}

/// Runs a command only to learn whether it works.
pub fn succeeds(command: Cmd<'_>) -> bool {
    command.ignore_stderr().read().is_ok()
}
