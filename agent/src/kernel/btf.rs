//! Looks up the offsets of kernel fields in the running kernel's BTF.

use std::{fs::File, io, os::fd::AsRawFd};

use anyhow::{Context, Result};
use btf_rs::{Backend, Btf, Struct, Type};
use kernspan_common::kernel_offsets::{ABSENT, KernelOffsets};
use nix::sys::memfd::{MFdFlags, memfd_create};

pub const BTF_PATH: &str = "/sys/kernel/btf/vmlinux";

pub fn kernel_offsets() -> Result<KernelOffsets> {
    let btf = open().with_context(|| format!("cannot read {BTF_PATH}"))?;
    KernelOffsets::resolve(|path| {
        let optional = path.starts_with("unix_") || path.ends_with("v6_daddr");
        offset(&btf, path)
            .or(optional.then_some(ABSENT))
            .with_context(|| {
                format!(
                    "this kernel has no field {path}; use Linux 6.1 or later, or upgrade kernspan"
                )
            })
    })
}

/// A mapped copy takes a fraction of the memory of a parsed one, and few kernels let the file itself be mapped.
fn open() -> Result<Btf> {
    let mut copy = File::from(memfd_create("btf", MFdFlags::MFD_CLOEXEC)?);
    io::copy(&mut File::open(BTF_PATH)?, &mut copy)?;
    Ok(Btf::from_file_with_backend(
        format!("/proc/self/fd/{}", copy.as_raw_fd()),
        Backend::Mmap,
    )?)
}

/// Drivers have structs of their own with names such as `file` and `socket`; those lack the members.
fn offset(btf: &Btf, path: &str) -> Option<u32> {
    let (name, members) = path.split_once('.')?;
    btf.resolve_types_by_name(name)
        .ok()?
        .into_iter()
        .find_map(|root| {
            let (offset, _) = members
                .split('.')
                .try_fold((0, root), |(offset, outer), name| {
                    let (within, inner) = member(btf, &composite(btf, outer)?, name)?;
                    Some((offset + within, inner))
                })?;
            Some(offset)
        })
}

/// Looks into anonymous structs and unions too, as C does.
fn member(btf: &Btf, outer: &Struct, wanted: &str) -> Option<(u32, Type)> {
    outer.members.iter().find_map(|field| {
        let (offset, kind) = (
            field.bit_offset() / 8,
            btf.resolve_chained_type(field).ok()?,
        );
        match btf.resolve_name(field).unwrap_or_default().as_str() {
            "" => member(btf, &composite(btf, kind)?, wanted)
                .map(|(within, kind)| (offset + within, kind)),
            name => (name == wanted).then_some((offset, kind)),
        }
    })
}

fn composite(btf: &Btf, kind: Type) -> Option<Struct> {
    match kind {
        Type::Struct(composite) | Type::Union(composite) => Some(composite),
        Type::Typedef(_) | Type::Const(_) | Type::Volatile(_) => {
            composite(btf, btf.resolve_chained_type(kind.as_btf_type()?).ok()?)
        }
        _ => None,
    }
}
