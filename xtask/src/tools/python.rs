//! Python environments, and the installer of conda-forge's packages, which runs in one.

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::cmd;

use crate::host::Host;

/// A virtual environment of the system's Python, with the packages that the `requirements` files
/// list. Returns its `bin` folder.
pub fn venv(host: &Host, name: &str, requirements: &[&str]) -> Result<PathBuf> {
    host.apt_install(&["python3-venv", "ca-certificates"])?;
    let python = cmd!(host.sh, "/usr/bin/python3 --version").read()?;
    let create = |folder: &Path| Ok(cmd!(host.sh, "/usr/bin/python3 -m venv {folder}").run()?);
    let folder = (host.cache).folder(name, "a Python environment", &python, create)?;
    pip_install(host, &folder, requirements)?;
    Ok(folder.join("bin"))
}

/// conda-forge's build of a CPython release, such as `3.12` or the free-threaded `3.14t`.
pub fn cpython(host: &Host, release: &str, requirements: &[&str]) -> Result<()> {
    let package = match release.strip_suffix('t') {
        Some(release) => format!("python-freethreading={release}"),
        None => format!("python={release}"),
    };
    let (name, contents) = (format!("python-{release}"), format!("CPython {release}"));
    conda_environment(host, &name, &contents, &[&package], requirements)
}

/// The cache's folder `name`, with conda-forge's `packages`, of which one is a Python, and what the
/// `requirements` files list.
pub fn conda_environment(
    host: &Host,
    name: &str,
    contents: &str,
    packages: &[&str],
    requirements: &[&str],
) -> Result<()> {
    let create = |folder: &Path| conda_install(host, folder, &[packages, &["pip"]].concat());
    let folder = (host.cache).folder(name, contents, &packages.join(" "), create)?;
    pip_install(host, &folder, requirements)
}

/// Installs conda-forge's `packages` under `prefix`.
pub fn conda_install(host: &Host, prefix: &Path, packages: &[&str]) -> Result<()> {
    let bin = venv(host, "venv-conda", &["xtask/conda/requirements.txt"])?;
    let downloads = host.cache.root().join("conda-downloads");
    cmd!(host.sh, "{bin}/python xtask/conda/install.py")
        .args([prefix, &downloads])
        .args(packages)
        .run()?;
    Ok(())
}

/// Runs pip, unless it last succeeded in `prefix` with the same requirements.
fn pip_install(host: &Host, prefix: &Path, requirements: &[&str]) -> Result<()> {
    let texts = requirements.iter().map(|file| host.sh.read_file(file));
    let wanted = texts.collect::<Result<String, _>>()?;
    let record = prefix.join("installed-requirements.txt");
    if host.sh.read_file(&record).unwrap_or_default() == wanted {
        return Ok(());
    }
    let (files, folder) = (requirements.join(", "), prefix.display());
    eprintln!("xtask: installing the packages of {files} in {folder}");
    host.sh.remove_path(&record)?;
    // -I: a package in the user's home folder must not count as installed, for root cannot see it.
    cmd!(host.sh, "{prefix}/bin/python -I -m pip install --quiet")
        .args(requirements.iter().flat_map(|file| ["--requirement", file]))
        .env("PIP_ROOT_USER_ACTION", "ignore")
        .run()?;
    Ok(host.sh.write_file(record, wanted)?)
}
