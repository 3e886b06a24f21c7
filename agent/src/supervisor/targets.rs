//! Follows the kernel's table of targets, and has workers look at each when that is due.
//!
//! Nothing here waits for a traced process or its files. A target is either in its slot or with one worker.

use std::{
    collections::{BTreeMap, HashMap, HashSet, hash_map::Entry},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use kernspan_common::process::{Facts, ProcessId};
use tokio::{task::JoinSet, time};

use super::{
    Options,
    target::{Shared, Target, pid_of},
};
use crate::{join::Notice, select};

/// A forked process that has not inherited a reader is most likely about to exec.
const FORK_DELAY: Duration = Duration::from_millis(50);
/// How many looks run at once, not counting the slow.
const WORKERS: usize = 2;
/// A look that has taken this long is reading a large file, or waiting; another starts beside it.
const SLOW: Duration = Duration::from_millis(25);
/// The most looks at once, slow ones too.
pub const MOST_WORKERS: usize = 64;
/// The start, or a reload, waits for the targets that exist, unless none has been settled for this long.
const PATIENCE: Duration = Duration::from_secs(5);

struct Slot {
    facts: Facts,
    /// As its SDK names it, once it has had a sampled span.
    service: Option<Arc<str>>,
    /// `None` while a worker has it.
    target: Option<Target>,
    /// Whether anything has changed since that worker took it.
    outdated: bool,
    /// Its place in the queue.
    due: Option<Instant>,
}

/// What a worker gives back.
struct Looked {
    process: ProcessId,
    target: Option<Target>,
    next: Option<Instant>,
}

pub struct Targets {
    shared: Arc<Shared>,
    slots: HashMap<ProcessId, Slot>,
    /// Unlike a binary heap, this can give up the look of a process that has exited.
    queue: BTreeMap<(Instant, u64), ProcessId>,
    workers: JoinSet<Looked>,
    /// When each running look began.
    running: HashMap<ProcessId, Instant>,
    settling: Option<Settling>,
}

/// The wait for the targets that were there at the start, or at a reload.
struct Settling {
    unsettled: HashSet<ProcessId>,
    /// Their global pids, for each of which one successor is waited for too.
    pids: HashSet<u32>,
    deadline: Instant,
}

impl Targets {
    /// Starts with those in the kernel's table.
    pub fn new(shared: Arc<Shared>) -> Self {
        let mut targets = Self {
            shared,
            slots: HashMap::new(),
            queue: BTreeMap::new(),
            workers: JoinSet::new(),
            running: HashMap::new(),
            settling: None,
        };
        targets.look_at_all();
        targets
    }

    pub fn set_options(&self, options: &Options) {
        self.shared.set_options(options);
    }

    /// Has every target looked at now, and starts the wait for them.
    pub fn look_at_all(&mut self) {
        let now = Instant::now();
        let present = self.shared.kernel.processes();
        for &facts in &present {
            self.insert(Target::new(facts, true), facts, now);
            self.look_again(facts.id);
        }
        self.settling = Some(Settling {
            unsettled: present.iter().map(|facts| facts.id).collect(),
            pids: present.iter().map(|facts| facts.global_pid).collect(),
            deadline: now + PATIENCE,
        });
    }

    pub fn is_settled(&self) -> bool {
        self.settling.is_none()
    }

    /// True once for each wait: when its targets are traced, or will not soon be.
    pub fn become_settled(&mut self) -> bool {
        let is_over =
            |wait: &mut Settling| wait.unsettled.is_empty() || wait.deadline <= Instant::now();
        let Some(wait) = self.settling.take_if(is_over) else {
            return false;
        };
        for slot in wait.unsettled.iter().filter_map(|id| self.slots.get(id)) {
            let problem = "is not traced yet: its executable or its memory is slow to read";
            self.shared.warn(&slot.facts, problem);
        }
        true
    }

    pub fn name(&mut self, process: ProcessId, service: String) {
        if let Some(slot) = self.slots.get_mut(&process) {
            slot.service = Some(service.into());
            self.look_again(process);
        }
    }

    /// Takes the kernel's events, and starts the looks that are due.
    pub fn attend(&mut self) {
        while let Some(facts) = self.shared.kernel.next_event() {
            self.update(facts);
        }
        while self.next_start().is_some_and(|time| time <= Instant::now())
            && let Some((_, process)) = self.queue.pop_first()
        {
            self.start_look(process);
        }
    }

    /// Waits until [`Self::attend`] has more to do than take events. It is safe to cancel.
    pub async fn progress(&mut self) -> Result<()> {
        let next = self.next_start();
        tokio::select! {
            Some(looked) = self.workers.join_next() => {
                self.take_back(looked.context("a look at a process failed; please report this")?);
            }
            () = time::sleep_until(next.unwrap_or_else(Instant::now).into()), if next.is_some() => {}
            else => std::future::pending().await,
        }
        Ok(())
    }

    /// Catches up with the kernel's table, for events that were lost.
    pub fn compare_with_kernel(&mut self) {
        let kernel = Arc::clone(&self.shared.kernel);
        let mut present = HashMap::new();
        for facts in kernel.processes() {
            // The kernel may have skipped the program at its exit.
            if facts.pid == 0 || select::exists(pid_of(&facts)) {
                present.insert(facts.id, facts);
            } else {
                kernel.release(&facts);
            }
        }
        let known = self.slots.values().map(|slot| slot.facts);
        let absent = known.filter(|facts| !present.contains_key(&facts.id));
        for facts in absent.collect::<Vec<_>>() {
            if !kernel.is_current(&facts) {
                self.update(Facts { gone: 1, ..facts });
            }
        }
        present.into_values().for_each(|facts| self.update(facts));
    }

    pub fn is_empty(&self) -> bool {
        self.slots.values().all(|slot| slot.facts.gone != 0)
            && self.shared.kernel.processes().is_empty()
    }

    fn insert(&mut self, target: Target, facts: Facts, due: Instant) {
        if let Entry::Vacant(entry) = self.slots.entry(facts.id) {
            entry.insert(Slot {
                facts,
                service: None,
                target: Some(target),
                outdated: false,
                due: None,
            });
            self.schedule(facts.id, Some(due));
        }
    }

    fn look_again(&mut self, process: ProcessId) {
        match self.slots.get_mut(&process) {
            Some(slot) if slot.target.is_none() => slot.outdated = true,
            _ => self.schedule(process, Some(Instant::now())),
        }
    }

    fn update(&mut self, facts: Facts) {
        let now = Instant::now();
        match self.slots.get_mut(&facts.id) {
            Some(slot) if slot.facts == facts || slot.facts.gone != 0 => {}
            Some(slot) => {
                slot.facts = facts;
                let is_plain = |target: &Target| !target.holds_files();
                if facts.gone != 0 && slot.target.as_ref().is_some_and(is_plain) {
                    self.remove(facts.id);
                } else {
                    self.look_again(facts.id);
                }
            }
            None if facts.gone != 0 => self.remove(facts.id),
            None => {
                let may_exec = facts.forked != 0 && !self.shared.kernel.has_reader(facts.id);
                let due = if may_exec { now + FORK_DELAY } else { now };
                self.insert(Target::new(facts, false), facts, due);
                // It may be one of those waited for, under a new identity.
                if let Some(wait) = &mut self.settling
                    && wait.pids.remove(&facts.global_pid)
                {
                    wait.unsettled.insert(facts.id);
                }
            }
        }
    }

    /// No worker may have the target, or it could still set a reader.
    fn remove(&mut self, process: ProcessId) {
        self.schedule(process, None);
        self.slots.remove(&process);
        self.settle(process);
        self.shared.kernel.remove_reader(process);
        self.shared.notices.send(Notice::Ended(process));
    }

    fn schedule(&mut self, process: ProcessId, due: Option<Instant>) {
        let Some(slot) = self.slots.get_mut(&process) else {
            return;
        };
        if let Some(old) = std::mem::replace(&mut slot.due, due) {
            self.queue.remove(&(old, process.bits()));
        }
        self.queue
            .extend(due.map(|due| ((due, process.bits()), process)));
    }

    /// When the first look in the queue is due and has a worker; `None` if that waits for one to finish.
    fn next_start(&self) -> Option<Instant> {
        let (&(due, _), _) = self.queue.first_key_value()?;
        let mut began: Vec<_> = self.running.values().collect();
        began.sort();
        let room = began
            .iter()
            .rev()
            .nth(WORKERS - 1)
            .map(|&&time| time + SLOW);
        (began.len() < MOST_WORKERS).then(|| room.map_or(due, |room| room.max(due)))
    }

    fn start_look(&mut self, process: ProcessId) {
        let Some(slot) = self.slots.get_mut(&process) else {
            return;
        };
        (slot.due, slot.outdated) = (None, false);
        let Some(mut target) = slot.target.take() else {
            return;
        };
        // Not every change is announced.
        let current = self.shared.kernel.current(&slot.facts);
        let gone = Facts {
            gone: 1,
            ..slot.facts
        };
        slot.facts = current.unwrap_or(gone);
        let (service, shared) = (slot.service.clone(), Arc::clone(&self.shared));
        self.running.insert(process, Instant::now());
        self.workers.spawn_blocking(move || {
            let next = current.map(|facts| target.look(facts, service.as_deref(), &shared));
            Looked {
                process,
                target: next.map(|_| target),
                next: next.flatten(),
            }
        });
    }

    fn take_back(&mut self, looked: Looked) {
        let process = looked.process;
        self.running.remove(&process);
        let (Some(target), Some(slot)) = (looked.target, self.slots.get_mut(&process)) else {
            return self.remove(process);
        };
        let in_line = target.is_in_line();
        slot.target = Some(target);
        let outdated = slot.outdated;
        self.schedule(process, outdated.then(Instant::now).or(looked.next));
        if !in_line && !outdated {
            self.settle(process);
        }
    }

    fn settle(&mut self, process: ProcessId) {
        if let Some(wait) = &mut self.settling
            && wait.unsettled.remove(&process)
        {
            wait.deadline = Instant::now() + PATIENCE;
        }
    }
}
