//! Fits the embedded programs to this kernel, and has them verified.

use anyhow::{Context, Result, anyhow, bail};
use aya::{
    Btf, Ebpf, EbpfLoader, VerifierLogLevel,
    maps::{Map, MapError, ProgramArray},
    programs::{BtfTracePoint, Iter, ProgramError, RawTracePoint, UProbe},
};
use aya_log::EbpfLogger;
use kernspan_common::kernel_offsets::KernelOffsets;
use kernspan_common::process::{BEGIN_CALL_SLOT, CONNECTION_SLOT, Runtime, SUBPROCESS_SLOT};

use super::{
    Clock, Counters, Kernel, Loaded, Plain, Probe, Ring, btf,
    host::{self, Verdict},
    program, shapes,
    uprobe::Detacher,
};

pub(super) const PROCESS_HOOKS: [&str; 4] = [
    "sched_process_exit",
    "sched_process_exec",
    "sched_process_fork",
    "cgroup_attach_task",
];

/// The programs that `sys_enter` hands over to.
const ENTER_PROGRAMS: [(u32, &str); 5] = [
    (CONNECTION_SLOT, "connection_enter"),
    (SUBPROCESS_SLOT, "subprocess_enter"),
    (BEGIN_CALL_SLOT, "begin_call"),
    (Runtime::GO.0, "go_enter"),
    (Runtime::PYTHON.0, "python_enter"),
];

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// A power of two.
    pub ring_bytes: u32,
}

impl Kernel {
    /// Loads every program, and attaches none.
    pub fn load(settings: Settings) -> Result<(Self, Ring)> {
        if let Some(check) = host::checks()
            .into_iter()
            .find(|check| check.verdict == Verdict::Failure)
        {
            bail!("{}: {}", check.name, check.detail);
        }
        let layout = btf::layout()?;
        let mut programs = create_maps(settings, Plain(layout.offsets))?;
        let mut handed_over: ProgramArray<_> = take_map(&mut programs, "ENTER_PROGRAMS")?;
        verify(&mut programs, &layout.uring_hooks)?;
        for (slot, name) in ENTER_PROGRAMS {
            handed_over.set(
                slot,
                program::<BtfTracePoint>(&mut programs, name)?.fd()?,
                0,
            )?;
        }
        return_freed_memory();

        let ring = Ring::new(take_map(&mut programs, "RECORDS")?);
        let mut loaded = Loaded {
            processes: take_map(&mut programs, "PROCESSES")?,
            readers: take_map(&mut programs, "READERS")?,
            orders: take_map(&mut programs, "ORDERS")?,
            switches: take_map(&mut programs, "SWITCHES")?,
            cgroups: take_map(&mut programs, "CGROUPS")?,
            wall_offset: take_map(&mut programs, "WALL_OFFSET")?,
            events: take_map(&mut programs, "PROCESS_EVENTS")?,
            counters: Counters::new(take_map(&mut programs, "COUNTERS")?),
            logger: EbpfLogger::init(&mut programs)?,
            call_hooks: Vec::new(),
            uring_programs: layout.uring_hooks.iter().map(|(name, _)| *name).collect(),
            silenced: false,
            _handed_over: handed_over,
            programs,
        };
        loaded.wall_offset.set(0, Clock::now().wall_offset(), 0)?;
        let kernel = Self {
            loaded: loaded.into(),
            detacher: Detacher::start()?,
        };
        Ok((kernel, ring))
    }
}

fn create_maps(settings: Settings, offsets: Plain<KernelOffsets>) -> Result<Ebpf> {
    return_freed_memory();
    let shapes = Plain(shapes::table());
    let wake_bytes = u64::from(settings.ring_bytes / 8);
    EbpfLoader::new()
        .btf(None)
        // The full log is long, and takes most of the time to load.
        .verifier_log_level(if log::log_enabled!(log::Level::Trace) { VerifierLogLevel::default() } else { VerifierLogLevel::STATS })
        .override_global("OFFSETS", &offsets, true)
        .override_global("CALL_SHAPES", &shapes, true)
        .override_global("WAKE_BYTES", &wake_bytes, true)
        .map_max_entries("RECORDS", settings.ring_bytes)
        .load(aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/kernspan-probes")))
        .context("cannot create the kernel's maps; that needs CAP_BPF, and room under the cgroup's memory limit")
}

fn verify(programs: &mut Ebpf, uring_hooks: &[(&str, &str)]) -> Result<()> {
    let btf = Btf::from_sys_fs()?;
    let hooks = PROCESS_HOOKS
        .into_iter()
        .chain(["sys_enter", "sys_exit"])
        .map(|hook| (hook, hook))
        .chain(uring_hooks.iter().copied());
    for (name, hook) in hooks.chain(ENTER_PROGRAMS.map(|(_, name)| (name, "sys_enter"))) {
        verified(
            name,
            program::<BtfTracePoint>(programs, name)?.load(hook, &btf),
        )?;
    }
    for name in Probe::PROGRAMS {
        verified(name, program::<UProbe>(programs, name)?.load())?;
    }
    verified(
        "survey",
        program::<Iter>(programs, "survey")?.load("task", &btf),
    )?;
    verified("sweep", program::<RawTracePoint>(programs, "sweep")?.load())?;
    for (name, program) in programs
        .programs()
        .filter(|(_, program)| program.fd().is_ok())
    {
        let checked = program
            .info()?
            .verified_instruction_count()
            .unwrap_or_default();
        log::debug!("{name} loaded; the verifier went through {checked} instructions");
    }
    Ok(())
}

fn verified(name: &str, outcome: Result<(), ProgramError>) -> Result<()> {
    outcome
        .map_err(|error| match error {
            ProgramError::LoadError { io_error, verifier_log } => anyhow!("{io_error}: {}", verifier_log.to_string().trim()),
            other => other.into(),
        })
        .with_context(|| format!("the kernel refused the program {name}; kernspan needs Linux 6.1 or later, and CAP_PERFMON"))
}

fn take_map<M: TryFrom<Map, Error = MapError>>(programs: &mut Ebpf, name: &str) -> Result<M> {
    Ok(programs
        .take_map(name)
        .with_context(|| format!("no map {name}"))?
        .try_into()?)
}

/// The kernel's BTF, once parsed, is more than all else that the agent holds, and glibc would keep its pages.
fn return_freed_memory() {
    #[cfg(target_env = "gnu")]
    #[expect(unsafe_code, reason = "no library wraps this call")]
    // SAFETY: it touches only memory that has been freed.
    unsafe {
        nix::libc::malloc_trim(0);
    }
}
