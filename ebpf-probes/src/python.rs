//! Finds the parent of a call that CPython makes.

use aya_ebpf::{
    macros::{btf_tracepoint, map},
    maps::Array,
    programs::BtfTracePointContext,
};
use kernspan_common::context::{Attribution, Miss, python::Walker};

use crate::{bpf::User, maps::current_target, names, syscall, task::Task};

/// The wall clock less the boot clock, which the agent keeps current.
#[map]
static WALL_OFFSET: Array<u64> = Array::with_max_entries(1, 0);

#[btf_tracepoint]
fn python_enter(context: BtfTracePointContext) {
    syscall::begin(&context, find_parent());
}

#[inline(always)]
fn find_parent() -> Result<(), Miss> {
    let (process, reader) = current_target().ok_or(Miss::NoSpan)?;
    let walker = Walker {
        memory: &User,
        layout: &reader.python,
    };

    let forked = if process.facts.forked == 0 {
        0
    } else {
        let wall_offset = *WALL_OFFSET.get(0).ok_or(Miss::NoSpan)?;
        process.facts.born.wrapping_add(wall_offset)
    };
    let current = walker.current(
        Task::current().thread_pointer()?,
        forked,
        &mut process.route,
    )?;
    syscall::set_parent(
        process.facts.id,
        &current.parent,
        Attribution::Context,
        current.witness,
    )?;
    let resource = current.parent.resource;
    names::ensure_resource_sent(&process.facts, resource, |service| {
        walker.service(resource, service)
    });
    Ok(())
}
