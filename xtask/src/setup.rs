//! `cargo xtask setup`: what building the kernel programs needs, beyond stable Rust.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::cmd;

use crate::host::Host;
use crate::tools::python::conda_install;

/// Where a toolchain keeps the standard library's sources.
const SOURCES: &str = "lib/rustlib/src";

const BPF_LINKER: &str = "0.13.0";

/// The LLVM releases for which that bpf-linker has an `llvm-N` feature.
const LINKER_LLVMS: [&str; 3] = ["21", "22", "23"];

pub fn run(host: &Host) -> Result<()> {
    let sysroot = sysroot(host)?;
    let llvm = llvm_release(&cmd!(host.sh, "rustc --version --verbose").read()?)?;

    // The BPF target has no prebuilt `core`.
    if !has_sources(&sysroot) {
        eprintln!("xtask: installing rust-src in {}", sysroot.display());
        cmd!(host.sh, "rustup component add rust-src")
            .run()
            .context(
                "rustup did not install rust-src; try `cargo xtask setup --rust-src-from-conda`",
            )?;
    }

    // A linker that was built for an earlier toolchain no longer finds its LLVM, and fails here.
    let installed = cmd!(host.sh, "bpf-linker --version").ignore_stderr().read();
    if !installed.is_ok_and(|version| version == format!("bpf-linker {BPF_LINKER}")) {
        install_linker(host, &sysroot.join("lib"), llvm)?;
    }
    eprintln!("xtask: rust-src and bpf-linker {BPF_LINKER} are in place");
    Ok(())
}

/// Links conda-forge's copy of the standard library's sources into the toolchain.
pub fn rust_src_from_conda(host: &Host) -> Result<()> {
    let sysroot = sysroot(host)?;
    if has_sources(&sysroot) {
        return Ok(());
    }
    let rustc = cmd!(host.sh, "rustc --version").read()?;
    let package = format!("rust-src={}", rustc.split(' ').nth(1).unwrap_or_default());
    let fill = |prefix: &_| conda_install(host, prefix, &[&package]);
    let prefix = host.cache.folder("rust-src", &package, &package, fill)?;
    let (sources, link) = (prefix.join(SOURCES), sysroot.join(SOURCES));
    cmd!(
        host.sh,
        "ln --symbolic --force --no-target-directory {sources} {link}"
    )
    .run()?;
    Ok(())
}

fn sysroot(host: &Host) -> Result<PathBuf> {
    Ok(cmd!(host.sh, "rustc --print sysroot").read()?.into())
}

fn has_sources(sysroot: &Path) -> bool {
    sysroot.join(SOURCES).join("rust/library/core").exists()
}

fn llvm_release(rustc_version: &str) -> Result<&'static str> {
    let version = rustc_version
        .lines()
        .find_map(|line| line.strip_prefix("LLVM version: "))
        .context("rustc does not say which LLVM it has")?;
    LINKER_LLVMS
        .into_iter()
        .find(|&release| version.split('.').next() == Some(release))
        .with_context(|| {
            let (known, rust) = (LINKER_LLVMS.join(", "), env!("CARGO_PKG_RUST_VERSION"));
            format!(
                "rustc has LLVM {version}, and bpf-linker {BPF_LINKER} supports {known}: \
                 run `rustup override set {rust}` in this checkout"
            )
        })
}

/// Builds bpf-linker against rustc's own LLVM: that one is sure to read rustc's bitcode, and
/// spares the user a system LLVM.
fn install_linker(host: &Host, rust_libraries: &Path, llvm: &str) -> Result<()> {
    let library = (host.sh.read_dir(rust_libraries)?.into_iter())
        .find(|path| path.to_string_lossy().contains("/libLLVM.so."))
        .with_context(|| {
            let folder = rust_libraries.display();
            format!("there is no libLLVM.so.* in {folder}: use a toolchain from rustup")
        })?;
    let prefix = host.sh.create_temp_dir()?;
    let links = host.sh.create_dir(prefix.path().join("lib"))?;
    symlink(&library, links.join("libLLVM.so"))?;
    symlink(
        &library,
        links.join(library.file_name().unwrap_or_default()),
    )?;

    eprintln!("xtask: installing bpf-linker {BPF_LINKER} in Cargo's bin folder (2 to 4 minutes)");
    let rpath = format!("-Clink-arg=-Wl,-rpath,{}", rust_libraries.display());
    host.cargo()
        .args(["install", "bpf-linker", "--version", BPF_LINKER])
        .args(["--locked", "--force", "--no-default-features"])
        .arg(format!("--features=llvm-{llvm}"))
        .env("LLVM_PREFIX", prefix.path())
        .env("CARGO_ENCODED_RUSTFLAGS", rpath)
        .run()?;

    let found = cmd!(host.sh, "bpf-linker --version").read();
    ensure!(
        found.is_ok_and(|version| version.ends_with(BPF_LINKER)),
        "the new bpf-linker is not the one on PATH: put Cargo's bin folder first"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_llvm_that_the_linker_cannot_use_is_refused_with_the_mend() {
        let rustc = |llvm| format!("rustc 1.95.0\nLLVM version: {llvm}\n");
        assert_eq!(llvm_release(&rustc("22.1.2")).unwrap(), "22");
        let message = llvm_release(&rustc("220.1")).unwrap_err().to_string();
        assert!(message.contains("LLVM 220.1") && message.contains("rustup override set"));
    }
}
