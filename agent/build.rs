//! Builds the kernel programs from source, for the agent to embed.

use std::env;

use anyhow::ensure;
use aya_build::{Package, Toolchain};

fn main() -> anyhow::Result<()> {
    ensure!(
        which::which("bpf-linker").is_ok(),
        "the kernel programs need bpf-linker and rust-src: run `cargo xtask setup` to install them"
    );
    println!("cargo:rerun-if-changed=../common");
    // `core` is built for the BPF target, which stable Rust allows only so. It is set here because
    // `cargo install --git` reads no `.cargo/config.toml`.
    #[expect(
        unsafe_code,
        reason = "aya-build takes this from the environment alone"
    )]
    // SAFETY: no other thread exists yet.
    unsafe {
        env::set_var("RUSTC_BOOTSTRAP", "1");
    }
    let toolchain = env::var("RUSTUP_TOOLCHAIN").unwrap_or_else(|_| "stable".into());
    let probes = Package {
        name: "kernspan-probes",
        root_dir: "../ebpf-probes",
        ..Package::default()
    };
    aya_build::build_ebpf([probes], Toolchain::Custom(&toolchain))
}
