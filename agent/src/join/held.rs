//! The calls of one parent, folded as they come.

use std::{collections::hash_map::Entry, mem, num::NonZeroU32};

use bytemuck::Zeroable;
use foldhash::HashMap;
use kernspan_common::{context::Attribution, record::Subprocess};

use super::Subject;
use crate::kernel::{Errno, Syscall, WallTime};

/// What calls must share to be folded.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct What {
    pub attribution: Attribution,
    pub subprocess: Subprocess,
    pub call: Syscall,
    pub errno: Option<Errno>,
    pub subject: Subject,
}

#[derive(Clone, Copy, Debug)]
pub struct Totals {
    pub start: WallTime,
    pub end: WallTime,
    pub count: u32,
    pub total_ns: u64,
    pub max_ns: u64,
    pub value: u64,
    pub tid: Option<NonZeroU32>,
}

/// The makings of one span.
pub struct Calls {
    pub resource: u64,
    pub what: What,
    pub totals: Totals,
}

#[derive(Default)]
pub struct Held {
    resource: u64,
    folds: HashMap<What, Totals>,
    singles: Vec<(What, Totals)>,
    bytes: usize,
}

impl Held {
    /// Roughly the memory that the calls take.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Gives the bytes by which it grew.
    pub fn add(
        &mut self,
        Calls {
            resource,
            what,
            totals,
        }: Calls,
        single: bool,
    ) -> usize {
        self.resource = resource;
        let text = match &what.subject {
            Subject::File(text) | Subject::UnixPeer(text) => text.len(),
            _ => 0,
        };
        if single {
            self.singles.push((what, totals));
        } else {
            match self.folds.entry(what) {
                Entry::Vacant(entry) => _ = entry.insert(totals),
                Entry::Occupied(mut entry) => match entry.get().merged(&totals) {
                    Some(merged) => {
                        entry.insert(merged);
                        return 0;
                    }
                    None => self
                        .singles
                        .push((entry.key().clone(), entry.insert(totals))),
                },
            }
        }
        let grown = size_of::<(What, Totals)>() * 3 / 2 + text;
        self.bytes += grown;
        grown
    }

    /// Gives up the calls, earliest first.
    pub fn take(&mut self) -> impl Iterator<Item = Calls> + use<> {
        let Self {
            resource,
            folds,
            mut singles,
            ..
        } = mem::take(self);
        singles.extend(folds);
        singles.sort_unstable_by_key(|(_, totals)| totals.start);
        singles.into_iter().map(move |(what, totals)| Calls {
            resource,
            what,
            totals,
        })
    }

    /// Folds all the calls, and if that is not enough sums them by name and error alone. Gives the number of spans
    /// that this does away with.
    pub fn coarsen(&mut self) -> u64 {
        let spans = |held: &Self| held.folds.len() + held.singles.len();
        let before = spans(self);
        for keep_subjects in [true, false] {
            if keep_subjects || spans(self) > before / 2 {
                for mut calls in self.take() {
                    if !keep_subjects {
                        (calls.what.subject, calls.what.subprocess) =
                            (Subject::None, Zeroable::zeroed());
                    }
                    self.add(calls, false);
                }
            }
        }
        (before - spans(self)) as u64
    }
}

impl Totals {
    /// `None` if the count would overflow.
    fn merged(&self, other: &Self) -> Option<Self> {
        Some(Self {
            start: self.start.min(other.start),
            end: self.end.max(other.end),
            count: self.count.checked_add(other.count)?,
            total_ns: self.total_ns.saturating_add(other.total_ns),
            max_ns: self.max_ns.max(other.max_ns),
            value: self.value.wrapping_add(other.value),
            tid: self.tid.filter(|_| self.tid == other.tid),
        })
    }
}
