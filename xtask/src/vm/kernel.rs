//! The guest's kernel, and the Debian packages that it and its first process come from.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::cmd;

use crate::host::Host;

/// What mounting the host's files and a container's takes, in the order of loading, under a kernel's
/// module folder. A kernel may have any of them built in.
const MODULES: [&str; 11] = [
    "drivers/virtio/virtio_ring",
    "drivers/virtio/virtio",
    "drivers/virtio/virtio_pci_modern_dev",
    "drivers/virtio/virtio_pci_legacy_dev",
    "drivers/virtio/virtio_pci",
    "fs/netfs/netfs",
    "fs/fscache/fscache",
    "net/9p/9pnet",
    "net/9p/9pnet_virtio",
    "fs/9p/9p",
    "fs/overlayfs/overlay",
];

pub struct Kernel {
    pub image: PathBuf,
    pub modules: Vec<PathBuf>,
}

impl Kernel {
    /// Debian's newest build of Linux 6.1 at the time that the cache is filled.
    pub fn oldest_supported(host: &Host) -> Result<Self> {
        let folder = (host.cache).folder("linux-6.1", "Debian's Linux 6.1", "6.1", |folder| {
            host.apt_update()?;
            let names = cmd!(host.sh, "apt-cache pkgnames linux-image-6.1.0-").read()?;
            let package = newest_generic(&names).context(
                "this machine's apt has no Linux 6.1. Download Debian 12's package \
                 linux-image-6.1.0-N-amd64, unpack it with `dpkg-deb -x FILE.deb DIR`, and pass \
                 `--kernel DIR/boot/vmlinuz-6.1.0-N-amd64`",
            )?;
            unpack(host, package, folder)
        })?;
        let image = (host.sh.read_dir(folder.join("boot"))?.into_iter())
            .find(|path| release(path).is_some())
            .context("the kernel's package has no image")?;
        Self::from_image(&image)
    }

    /// The kernel `ROOT/boot/vmlinuz-RELEASE`, whose modules are in `ROOT/lib/modules/RELEASE`.
    pub fn from_image(image: &Path) -> Result<Self> {
        let image = fs::canonicalize(image)
            .with_context(|| format!("cannot open the kernel {}", image.display()))?;
        let release = release(&image).unwrap_or_default();
        let folders = ["../lib", "../usr/lib"]
            .map(|lib| image.with_file_name(format!("{lib}/modules/{release}/kernel")));
        let find = |module| {
            let files = [format!("{module}.ko"), format!("{module}.ko.xz")];
            (folders.iter())
                .flat_map(|folder| files.iter().map(|file| folder.join(file)))
                .find(|path| path.exists())
        };
        let modules = MODULES.into_iter().filter_map(find).collect();
        Ok(Self { image, modules })
    }
}

/// A static BusyBox. Installing its package would replace the one that the host boots with.
pub fn busybox(host: &Host) -> Result<PathBuf> {
    let package = "busybox-static";
    let folder = host.cache.folder("busybox", "BusyBox", package, |folder| {
        host.apt_update()?;
        unpack(host, package, folder)
    })?;
    ["usr/bin/busybox", "bin/busybox"]
        .into_iter()
        .map(|path| folder.join(path))
        .find(|path| path.exists())
        .context("BusyBox's package has no program")
}

fn unpack(host: &Host, package: &str, folder: &Path) -> Result<()> {
    let downloads = host.sh.create_temp_dir()?;
    let _inside = host.sh.push_dir(downloads.path());
    cmd!(host.sh, "apt-get download --quiet {package}").run()?;
    let archive = host.sh.read_dir(".")?;
    cmd!(host.sh, "dpkg-deb --extract {archive...} {folder}").run()?;
    Ok(())
}

fn release(image: &Path) -> Option<&str> {
    image.file_name()?.to_str()?.strip_prefix("vmlinuz-")
}

/// The cloud flavour has no 9p.
fn newest_generic(packages: &str) -> Option<&str> {
    let abi = |name: &str| {
        let flavoured = name.strip_prefix("linux-image-6.1.0-")?;
        flavoured.strip_suffix("-amd64")?.parse::<u32>().ok()
    };
    let numbered = packages.lines().filter_map(|name| Some((abi(name)?, name)));
    numbered.max().map(|(_, name)| name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_generic_kernel_with_the_highest_abi_is_chosen() {
        let packages = "linux-image-6.1.0-9-amd64\nlinux-image-6.1.0-59-amd64\n\
            linux-image-6.1.0-60-cloud-amd64\nlinux-image-6.1.0-60-amd64-dbg\n";
        assert_eq!(newest_generic(packages), Some("linux-image-6.1.0-59-amd64"));
        assert_eq!(newest_generic(""), None);
    }
}
