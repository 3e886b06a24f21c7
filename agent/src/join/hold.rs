//! Holds each parent's calls until they may go out, and folds them meanwhile.
//!
//! A Go span's calls wait for its end to confirm them. Other calls wait only to be folded.

use std::{cmp::Reverse, collections::hash_map::Entry, mem, num::NonZeroU32, sync::Arc};

use foldhash::HashMap;
use kernspan_common::{context::Attribution, process::ProcessId, record::SLOW_CALL_NS};

use super::{Detail, Subject, reason};
use crate::{
    account::{Account, Class, Reason},
    kernel::{Errno, Syscall, WallTime},
};

/// After this many sweeps, the kernel holds no fold from before them. One may miss a fold that is in use.
pub const SETTLING_SWEEPS: u32 = 2;
/// A parent whose end cannot be seen is released after this many sweeps without a call, or this many in all.
const IDLE_SWEEPS: u32 = 5;
const WINDOW_SWEEPS: u32 = 25;
/// Roughly the most memory that held calls take.
pub const BUDGET: usize = 20 << 20;
const PARENT_BYTES: usize = 2 * size_of::<(ParentKey, Held)>() + 4 * size_of::<(What, Totals)>();

const NOT_CONFIRMED: Reason = reason(
    Class::Withheld,
    "span_not_confirmed",
    "calls were left out, as their Go span ended on another goroutine or out of order",
);
const NOT_ENDED: Reason = reason(
    Class::Withheld,
    "span_not_ended",
    "calls were left out, as their Go span had not ended when its process or the agent did",
);
const HOLD_FULL: Reason = reason(
    Class::Lost,
    "hold_full",
    "too many Go spans with calls were open, and the oldest lost theirs; look for spans that are never ended",
);
const DETAIL_DROPPED: Reason = reason(
    Class::Lost,
    "detail_dropped",
    "an open Go span had more calls than can be held, so they were folded, at worst without their paths and peers; split it into shorter spans",
);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ParentKey {
    pub process: ProcessId,
    pub trace_id: [u64; 2],
    pub span_id: u64,
}

/// What calls must share to be folded.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct What {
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
    pub attribution: Attribution,
    pub what: What,
    pub totals: Totals,
}

type Released = Vec<(ParentKey, Calls)>;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// The calls are certain, but more may come.
    Certain,
    AwaitingEnd,
    Confirmed,
    Void,
}

struct Held {
    state: State,
    resource: u64,
    attribution: Attribution,
    first_sweep: u32,
    /// When the last call or the end came.
    last_sweep: u32,
    folds: HashMap<What, Totals>,
    singles: Vec<(What, Totals)>,
    bytes: usize,
}

pub struct Hold {
    detail: Detail,
    parents: HashMap<ParentKey, Held>,
    bytes: usize,
    sweeps: u32,
    account: Arc<Account>,
}

impl Hold {
    pub fn new(detail: Detail, account: Arc<Account>) -> Self {
        Self {
            detail,
            parents: HashMap::default(),
            bytes: 0,
            sweeps: 0,
            account,
        }
    }

    pub fn add(&mut self, parent: ParentKey, calls: Calls, released: &mut Released) {
        let single = self.detail == Detail::Calls || calls.totals.max_ns >= SLOW_CALL_NS;
        let state = if calls.attribution == Attribution::Goroutine {
            State::AwaitingEnd
        } else {
            State::Certain
        };
        if single && state == State::Certain {
            return released.push((parent, calls));
        }
        let held = self.parents.entry(parent).or_insert_with(|| {
            self.bytes += PARENT_BYTES;
            Held {
                state,
                resource: calls.resource,
                attribution: calls.attribution,
                first_sweep: self.sweeps,
                last_sweep: self.sweeps,
                folds: HashMap::default(),
                singles: Vec::new(),
                bytes: PARENT_BYTES,
            }
        });
        held.last_sweep = self.sweeps;
        self.bytes += held.add(calls.what, calls.totals, single);
        if self.bytes > BUDGET {
            self.relieve(released);
        }
    }

    pub fn span_ended(&mut self, parent: ParentKey, confirmed: bool, released: &mut Released) {
        let Some(held) = self.parents.get_mut(&parent) else {
            return;
        };
        held.state = if confirmed {
            State::Confirmed
        } else {
            State::Void
        };
        held.last_sweep = self.sweeps;
        // With no folds in the kernel, no call comes after the end.
        if self.detail == Detail::Calls {
            self.remove(parent, NOT_ENDED, released);
        }
    }

    pub fn sweep(&mut self, released: &mut Released) {
        self.sweeps += 1;
        let now = self.sweeps;
        self.remove_where(released, |_, held| match held.state {
            State::Certain => {
                now - held.last_sweep >= IDLE_SWEEPS || now - held.first_sweep >= WINDOW_SWEEPS
            }
            State::AwaitingEnd => false,
            State::Confirmed | State::Void => now - held.last_sweep >= SETTLING_SWEEPS,
        });
    }

    /// No more records will come from the processes that `ended` accepts.
    pub fn close(&mut self, ended: impl Fn(ProcessId) -> bool, released: &mut Released) {
        self.remove_where(released, |parent, _| ended(parent.process));
    }

    /// Gets well under the budget by the least harmful means that will do.
    fn relieve(&mut self, released: &mut Released) {
        const TARGET: usize = BUDGET / 4 * 3;
        // Sending early costs only some folding. A Go span whose folds may still be in the kernel keeps its state.
        self.remove_where(released, |_, held| held.state == State::Certain);
        for (&parent, held) in self
            .parents
            .iter_mut()
            .filter(|(_, held)| held.state != State::AwaitingEnd)
        {
            self.bytes -= held.release(parent, NOT_ENDED, &self.account, released);
        }

        let mut order: Vec<_> = self
            .parents
            .iter()
            .map(|(&parent, held)| (parent, held.bytes, held.last_sweep))
            .collect();
        order.sort_unstable_by_key(|&(_, bytes, _)| Reverse(bytes));
        for (parent, ..) in order
            .iter()
            .take_while(|(_, bytes, _)| *bytes > 8 * PARENT_BYTES)
        {
            if let (true, Some(held)) = (self.bytes > TARGET, self.parents.get_mut(parent)) {
                self.bytes -= held.bytes;
                self.account.add_missing(DETAIL_DROPPED, held.coarsen());
                self.bytes += held.bytes;
            }
        }
        order.sort_unstable_by_key(|&(.., last_sweep)| last_sweep);
        for (parent, ..) in order {
            if self.bytes > TARGET {
                self.remove(parent, HOLD_FULL, released);
            }
        }
    }

    fn remove(&mut self, parent: ParentKey, if_open: Reason, released: &mut Released) {
        if let Some(mut held) = self.parents.remove(&parent) {
            self.bytes -= PARENT_BYTES + held.release(parent, if_open, &self.account, released);
        }
    }

    fn remove_where(&mut self, released: &mut Released, due: impl Fn(&ParentKey, &Held) -> bool) {
        for (parent, mut held) in self.parents.extract_if(|parent, held| due(parent, held)) {
            self.bytes -= PARENT_BYTES + held.release(parent, NOT_ENDED, &self.account, released);
        }
    }
}

impl Held {
    /// Gives the bytes by which it grew.
    fn add(&mut self, what: What, totals: Totals, single: bool) -> usize {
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

    fn take(&mut self) -> Vec<(What, Totals)> {
        self.bytes = PARENT_BYTES;
        let mut all = mem::take(&mut self.singles);
        all.extend(mem::take(&mut self.folds));
        all
    }

    /// Sends or drops the calls, as the state demands, and gives the bytes by which it shrank.
    fn release(
        &mut self,
        parent: ParentKey,
        if_open: Reason,
        account: &Account,
        released: &mut Released,
    ) -> usize {
        let freed = self.bytes - PARENT_BYTES;
        let mut all = self.take();
        let dropped = match self.state {
            State::Certain | State::Confirmed => None,
            State::AwaitingEnd => Some(if_open),
            State::Void => Some(NOT_CONFIRMED),
        };
        if let Some(reason) = dropped {
            account.add_missing(
                reason,
                all.iter().map(|(_, totals)| u64::from(totals.count)).sum(),
            );
        } else {
            all.sort_unstable_by_key(|(_, totals)| totals.start);
            let Self {
                resource,
                attribution,
                ..
            } = *self;
            released.extend(all.into_iter().map(|(what, totals)| {
                (
                    parent,
                    Calls {
                        resource,
                        attribution,
                        what,
                        totals,
                    },
                )
            }));
        }
        freed
    }

    /// Folds all the calls, and if that is not enough sums them by name and error alone. Gives the number of spans
    /// that this does away with.
    fn coarsen(&mut self) -> u64 {
        let spans = |held: &Self| held.folds.len() + held.singles.len();
        let before = spans(self);
        for keep_subjects in [true, false] {
            if keep_subjects || spans(self) > before / 2 {
                for (what, totals) in self.take() {
                    let subject = if keep_subjects {
                        what.subject
                    } else {
                        Subject::None
                    };
                    self.add(What { subject, ..what }, totals, false);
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
