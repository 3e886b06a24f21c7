//! Looks up the offsets of kernel fields in the running kernel's BTF.

use std::{fs::File, io, os::fd::AsRawFd};

use anyhow::{Context, Result};
use btf_rs::{Backend, Btf, Struct, Type};
use kernspan_common::kernel_offsets::{ABSENT, KernelOffsets};
use nix::sys::memfd::{MFdFlags, memfd_create};

pub const BTF_PATH: &str = "/sys/kernel/btf/vmlinux";

/// The tracepoint that io_uring passes for each request: its present name, and that in Linux 6.1.
const SUBMIT_HOOKS: [&str; 2] = ["io_uring_submit_req", "io_uring_submit_sqe"];

/// What the programs must be told of the running kernel.
pub struct Layout {
    pub offsets: KernelOffsets,
    /// The io_uring programs, each with its tracepoint, in the order to attach them. There are none if the kernel
    /// has no io_uring, or one whose insides have changed.
    pub uring_hooks: Vec<(&'static str, &'static str)>,
}

pub fn layout() -> Result<Layout> {
    let btf = open().with_context(|| format!("cannot read {BTF_PATH}"))?;
    let mut knows_uring = true;
    let offsets = KernelOffsets::resolve(|path| {
        let found = offset(&btf, path).or_else(|| enumerator(&btf, path));
        let of_uring = path.starts_with("io_") || path.starts_with("REQ_F_");
        knows_uring &= !of_uring || found.is_some();
        let optional = of_uring || path.starts_with("unix_") || path.ends_with("v6_daddr");
        found.or(optional.then_some(ABSENT)).with_context(|| {
            format!("this kernel has no field {path}; use Linux 6.1 or later, or upgrade kernspan")
        })
    })?;
    let uring_hooks = uring_hooks(&btf).filter(|_| knows_uring);
    Ok(Layout {
        offsets,
        uring_hooks: uring_hooks.unwrap_or_default(),
    })
}

fn uring_hooks(btf: &Btf) -> Option<Vec<(&'static str, &'static str)>> {
    let hook = |program, tracepoints: &[&'static str]| {
        let exists = |name: &&&str| {
            let ids = btf.resolve_ids_by_name(&format!("btf_trace_{name}"));
            ids.is_ok_and(|ids| !ids.is_empty())
        };
        Some((program, *tracepoints.iter().find(exists)?))
    };
    Some(vec![
        hook("io_uring_complete", &["io_uring_complete"])?,
        hook("io_uring_req_failed", &["io_uring_req_failed"])?,
        hook("io_uring_submit", &SUBMIT_HOOKS)?,
    ])
}

/// The value of a member of an enum that has no name.
fn enumerator(btf: &Btf, name: &str) -> Option<u32> {
    let mut anonymous = btf.resolve_ids_by_name("").ok()?.into_iter();
    anonymous.find_map(|id| {
        let Type::Enum(values) = btf.resolve_type_by_id(id).ok()? else {
            return None;
        };
        let mut members = values.members.iter();
        let member = members.find(|member| btf.resolve_name(*member).is_ok_and(|own| own == name));
        Some(member?.val())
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
