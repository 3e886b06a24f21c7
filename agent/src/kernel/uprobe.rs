//! Attaches uprobes from any thread, and detaches them on one of its own.

use std::{
    fs::File,
    num::NonZeroU32,
    os::fd::AsRawFd,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc::{self, Sender},
    },
    thread,
};

use anyhow::{Context, Result};
use aya::programs::{
    ProbeKind, UProbe,
    uprobe::{UProbeAttachPoint, UProbeLink, UProbeScope},
};

use super::{Kernel, program};

/// An attached uprobe. Soon after it is dropped, the process's code is restored.
pub struct Uprobe {
    link: Option<UProbeLink>,
    detacher: Detacher,
}

/// The kernel detaches one uprobe at a time, in tens of milliseconds each, so more threads would only wait.
#[derive(Clone)]
pub(super) struct Detacher {
    queue: Sender<UProbeLink>,
    pending: Arc<AtomicUsize>,
}

impl Detacher {
    pub(super) fn start() -> Result<Self> {
        let (queue, links) = mpsc::channel();
        let pending = Arc::<AtomicUsize>::default();
        let left = Arc::clone(&pending);
        thread::Builder::new()
            .name("kernspan-detach".into())
            .spawn(move || {
                for link in links {
                    drop(link);
                    left.fetch_sub(1, Relaxed);
                }
            })?;
        Ok(Self { queue, pending })
    }
}

impl Drop for Uprobe {
    fn drop(&mut self) {
        if let Some(link) = self.link.take() {
            self.detacher.pending.fetch_add(1, Relaxed);
            // Were the thread gone, the link would be detached here.
            let _ = self.detacher.queue.send(link);
        }
    }
}

impl Kernel {
    /// Puts the program `name` at `offset` of `file`, in process `pid` alone. It waits for the file and for the
    /// process's memory, and holds no lock meanwhile.
    pub fn attach_uprobe(
        &self,
        name: &'static str,
        (file, offset): (&File, u64),
        (pid, cookie): (NonZeroU32, u32),
    ) -> Result<Uprobe> {
        let info = program::<UProbe>(&mut self.loaded.lock().programs, name)?.info()?;
        #[expect(unsafe_code, reason = "aya has no safe way to share a program")]
        // SAFETY: the program was loaded as an entry uprobe.
        let mut program =
            unsafe { UProbe::from_program_info(info, name.into(), ProbeKind::Entry) }?;
        // The file that was inspected, whatever has become of its name.
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        let point = UProbeAttachPoint {
            location: offset.into(),
            cookie: Some(cookie.into()),
        };
        let link = program
            .attach(point, path, UProbeScope::OneProcess(pid))
            .context("cannot attach a uprobe; that needs CAP_SYS_ADMIN and a kernel with CONFIG_UPROBE_EVENTS")?;
        Ok(Uprobe {
            link: Some(program.take_link(link)?),
            detacher: self.detacher.clone(),
        })
    }

    /// How many dropped uprobes are still attached. Each holds a descriptor.
    pub fn detaches_pending(&self) -> usize {
        self.detacher.pending.load(Relaxed)
    }
}
