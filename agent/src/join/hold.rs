//! Holds each parent's calls until they may go out, and folds them meanwhile.
//!
//! Calls with a proviso wait for its verdict. Others wait only to be folded.

use std::{cmp::Reverse, sync::Arc};

use foldhash::HashMap;
use kernspan_common::{
    process::ProcessId,
    record::{Proviso, SLOW_CALL_NS},
};

use super::{
    Detail,
    held::{Calls, Held, Totals, What},
    reason,
};
use crate::account::{Account, Class, Reason};

/// After this many sweeps, the kernel holds no fold from before them. One may miss a fold that is in use.
pub const SETTLING_SWEEPS: u32 = 2;
/// A parent whose end cannot be seen is released after this many sweeps without a call, or this many in all.
const IDLE_SWEEPS: u32 = 5;
const WINDOW_SWEEPS: u32 = 25;
/// Roughly the most memory that held calls take.
pub const BUDGET: usize = 20 << 20;
const PARENT_BYTES: usize = 2 * size_of::<(ParentKey, Waiting)>() + 4 * size_of::<(What, Totals)>();

const NOT_CONFIRMED: Reason = reason(
    Class::Withheld,
    "span_not_confirmed",
    "calls were left out, as their Go span ended on another goroutine or out of order",
);
const HEIR_LIVED_ON: Reason = reason(
    Class::Withheld,
    "goroutine_outlived_span",
    "calls were left out, as their goroutine lived on after the span that it was started in, and may be a shared worker",
);
const LOAN_ENDED: Reason = reason(
    Class::Withheld,
    "subprocess_outlived_span",
    "a subprocess's calls were left out, as they came after its span, or it reads input and lived on after the span",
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
    pub proviso: Proviso,
    pub batch: u64,
}

impl ParentKey {
    /// Where its calls go once they are confirmed, to be folded with those of other heirs and batches.
    fn then(self, (proviso, batch): Terms) -> Self {
        Self {
            proviso,
            batch,
            ..self
        }
    }

    /// Why its calls are dropped if the verdict goes against them.
    fn refusal(self) -> Reason {
        match self.proviso {
            Proviso::HEIR => HEIR_LIVED_ON,
            Proviso::LOAN | Proviso::EXIT => LOAN_ENDED,
            _ => NOT_CONFIRMED,
        }
    }
}

/// A proviso and its batch.
type Terms = (Proviso, u64);
type Released = Vec<(ParentKey, Calls)>;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// The calls are certain, but more may come.
    Certain,
    AwaitingVerdict,
    Confirmed(Terms),
    Void,
}

struct Waiting {
    state: State,
    first_sweep: u32,
    /// When the last call or the verdict came.
    last_sweep: u32,
    held: Held,
}

pub struct Hold {
    detail: Detail,
    parents: HashMap<ParentKey, Waiting>,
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

    pub fn set_detail(&mut self, detail: Detail) {
        self.detail = detail;
    }

    pub fn add(&mut self, parent: ParentKey, calls: Calls, released: &mut Released) {
        let single = self.detail == Detail::Calls || calls.totals.max_ns >= SLOW_CALL_NS;
        if single && parent.proviso == Proviso::NONE {
            return released.push((parent, calls));
        }
        let waiting = self.touch(parent);
        if let State::Confirmed(next) = waiting.state
            && (single || parent.proviso != Proviso::SPAN_END)
        {
            return self.add(parent.then(next), calls, released);
        }
        self.bytes += waiting.held.add(calls, single);
        self.relieve(released);
    }

    /// `next` is what the calls wait for now, if they are confirmed. The verdict is kept for a while, as the kernel may
    /// still have folds that it settles.
    pub fn judge(&mut self, parent: ParentKey, next: Option<Terms>, released: &mut Released) {
        let next = next.filter(|next| next.0 < parent.proviso);
        let folds_in_place = parent.proviso == Proviso::SPAN_END && self.detail != Detail::Calls;
        let waiting = self.touch(parent);
        waiting.state = next.map_or(State::Void, State::Confirmed);
        if let Some(next) = next
            && !folds_in_place
        {
            let (bytes, all) = (waiting.held.bytes(), waiting.held.take());
            self.bytes -= bytes;
            for calls in all {
                self.add(parent.then(next), calls, released);
            }
        }
        self.relieve(released);
    }

    fn touch(&mut self, parent: ParentKey) -> &mut Waiting {
        let waiting = self.parents.entry(parent).or_insert_with(|| {
            self.bytes += PARENT_BYTES;
            Waiting {
                state: if parent.proviso == Proviso::NONE {
                    State::Certain
                } else {
                    State::AwaitingVerdict
                },
                first_sweep: self.sweeps,
                last_sweep: self.sweeps,
                held: Held::default(),
            }
        });
        waiting.last_sweep = self.sweeps;
        waiting
    }

    pub fn sweep(&mut self, released: &mut Released) {
        self.sweeps += 1;
        let now = self.sweeps;
        self.remove_where(released, |_, waiting| match waiting.state {
            State::Certain => {
                now - waiting.last_sweep >= IDLE_SWEEPS
                    || now - waiting.first_sweep >= WINDOW_SWEEPS
            }
            State::AwaitingVerdict => false,
            State::Confirmed(_) | State::Void => now - waiting.last_sweep >= SETTLING_SWEEPS,
        });
    }

    /// No more records will come from the processes that `ended` accepts.
    pub fn close(&mut self, ended: impl Fn(ProcessId) -> bool, released: &mut Released) {
        self.remove_where(released, |parent, _| ended(parent.process));
    }

    /// If over the budget, gets well under it by the least harmful means that will do.
    fn relieve(&mut self, released: &mut Released) {
        const TARGET: usize = BUDGET / 4 * 3;
        if self.bytes <= BUDGET {
            return;
        }
        // Sending early costs only some folding. A verdict stays, as folds may still be in the kernel.
        self.remove_where(released, |_, waiting| waiting.state == State::Certain);
        for (&parent, waiting) in &mut self.parents {
            if waiting.state != State::AwaitingVerdict {
                self.bytes -= waiting.release(parent, NOT_ENDED, &self.account, released);
            }
        }

        let mut order: Vec<_> = self
            .parents
            .iter()
            .map(|(&parent, waiting)| (parent, waiting.held.bytes(), waiting.last_sweep))
            .collect();
        order.sort_unstable_by_key(|&(_, bytes, _)| Reverse(bytes));
        for (parent, ..) in order
            .iter()
            .take_while(|(_, bytes, _)| *bytes > 7 * PARENT_BYTES)
        {
            if let (true, Some(Waiting { held, .. })) =
                (self.bytes > TARGET, self.parents.get_mut(parent))
            {
                self.bytes -= held.bytes();
                self.account.add_missing(DETAIL_DROPPED, held.coarsen());
                self.bytes += held.bytes();
            }
        }
        // Old verdicts, which hold no calls, go before any call does.
        order.sort_unstable_by_key(|&(_, bytes, last_sweep)| (bytes != 0, last_sweep));
        for (parent, ..) in order {
            if self.bytes > TARGET
                && let Some(mut waiting) = self.parents.remove(&parent)
            {
                self.bytes -=
                    PARENT_BYTES + waiting.release(parent, HOLD_FULL, &self.account, released);
            }
        }
    }

    fn remove_where(
        &mut self,
        released: &mut Released,
        due: impl Fn(&ParentKey, &Waiting) -> bool,
    ) {
        for (parent, mut waiting) in self
            .parents
            .extract_if(|parent, waiting| due(parent, waiting))
        {
            let unsettled = if parent.proviso == Proviso::SPAN_END {
                NOT_ENDED
            } else {
                parent.refusal()
            };
            self.bytes -=
                PARENT_BYTES + waiting.release(parent, unsettled, &self.account, released);
        }
    }
}

impl Waiting {
    /// Sends or drops the calls, as the state demands, and gives the bytes by which it shrank.
    fn release(
        &mut self,
        parent: ParentKey,
        unsettled: Reason,
        account: &Account,
        released: &mut Released,
    ) -> usize {
        let (freed, all) = (self.held.bytes(), self.held.take());
        let dropped = match self.state {
            State::Certain | State::Confirmed(_) => None,
            State::AwaitingVerdict => Some(unsettled),
            State::Void => Some(parent.refusal()),
        };
        match dropped {
            Some(reason) => {
                account.add_missing(reason, all.map(|calls| u64::from(calls.totals.count)).sum())
            }
            None => released.extend(all.map(|calls| (parent, calls))),
        }
        freed
    }
}
