//! `cargo xtask lint`: every language's formatter and linter. One failure does not hide the rest.

use std::path::Path;

use anyhow::{Result, ensure};
use xshell::{Cmd, cmd};

use crate::build::HOST_CRATES;
use crate::host::{Host, succeeds};
use crate::setup;
use crate::tools::go::Go;
use crate::tools::python;

pub fn run(host: &Host) -> Result<()> {
    let mut failures = 0;
    let checks = [
        rust_checks(host)?,
        go_checks(host)?,
        python_checks(host)?,
        shell_checks(host)?,
    ];
    for check in checks.into_iter().flatten() {
        if let Err(error) = check.run() {
            eprintln!("xtask: {error}");
            failures += 1;
        }
    }
    ensure!(failures == 0, "{failures} of the checks above failed");
    Ok(())
}

fn rust_checks(host: &Host) -> Result<Vec<Cmd<'_>>> {
    // Clippy runs the agent's build script, which links the probes.
    setup::run(host)?;
    for (component, subcommand) in [("rustfmt", "fmt"), ("clippy", "clippy")] {
        if !succeeds(host.cargo().args([subcommand, "--version"])) {
            eprintln!("xtask: installing {component} in the Rust toolchain");
            cmd!(host.sh, "rustup component add {component}").run()?;
        }
    }
    let clippy = || host.cargo().args(["clippy", "--locked", "--keep-going"]);
    let deny_warnings = ["--", "-D", "warnings"];
    Ok(vec![
        host.cargo().args(["fmt", "--all", "--check"]),
        clippy()
            .args(HOST_CRATES)
            .arg("--all-targets")
            .args(deny_warnings),
        clippy()
            .args(["--package", "kernspan-probes"])
            .args(["--target", "bpfel-unknown-none", "-Z", "build-std=core"])
            .args(deny_warnings)
            .env("RUSTC_BOOTSTRAP", "1"),
    ])
}

fn go_checks(host: &Host) -> Result<Vec<Cmd<'_>>> {
    let go = Go::find(host)?;
    let mut checks = vec![go.gofmt().arg("-d").args(host.sources(&["*.go"])?)];
    for manifest in host.sources(&["*/go.mod"])? {
        let vet = || go.command(Path::new(&manifest).with_file_name(""), "vet");
        checks.push(vet().arg("./..."));
        checks.push(
            vet()
                .args(["-tags=cgo_app", "./..."])
                .env("CGO_ENABLED", "1"),
        );
    }
    Ok(checks)
}

fn python_checks(host: &Host) -> Result<Vec<Cmd<'_>>> {
    // mypy reads the types of the packages that the checked files import.
    let requirements = host.sources(&["*requirements.txt", ":!tests"])?;
    let requirements: Vec<_> = requirements.iter().map(String::as_str).collect();
    let bin = python::venv(host, "venv-lint", &requirements)?;
    let typed = host.sources(&["*.py", ":!tests"])?;
    Ok(vec![
        cmd!(host.sh, "{bin}/ruff check"),
        cmd!(host.sh, "{bin}/ruff format --diff"),
        cmd!(host.sh, "{bin}/mypy --strict {typed...}"),
    ])
}

fn shell_checks(host: &Host) -> Result<Vec<Cmd<'_>>> {
    host.apt_install(&["shellcheck"])?;
    let scripts = host.sources(&["*.sh", ".ci/run"])?;
    Ok(vec![cmd!(host.sh, "shellcheck {scripts...}")])
}
