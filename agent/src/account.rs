//! The running totals of what was sent, left out and lost. Every stage writes to one `Account`.

use std::{
    collections::BTreeMap,
    fmt,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

/// Why something did not reach the backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Reason {
    pub class: Class,
    /// `kernel`, `join` or `export`.
    pub stage: &'static str,
    /// A fixed name in snake case, for the summary and as a metric's attribute.
    pub name: &'static str,
    /// The cause and the mend, logged the first time.
    pub advice: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    /// kernspan should have delivered it, and could not.
    Lost,
    /// Left out on purpose, because its parent was in doubt.
    Withheld,
}

#[derive(Debug, Default)]
pub struct Account {
    sent: AtomicU64,
    folded: AtomicU64,
    missing: Mutex<BTreeMap<Reason, u64>>,
}

impl Account {
    /// Spans that every destination accepted.
    pub fn add_sent(&self, spans: u64) {
        self.sent.fetch_add(spans, Relaxed);
    }

    /// Calls that share a span with an earlier one.
    pub fn add_folded(&self, calls: u64) {
        self.folded.fetch_add(calls, Relaxed);
    }

    pub fn add_missing(&self, reason: Reason, count: u64) {
        if count == 0 {
            return;
        }
        let first = {
            let mut missing = self.lock();
            let total = missing.entry(reason).or_default();
            *total += count;
            *total == count
        };
        match reason.class {
            Class::Lost if first => log::warn!("{}: {}", reason.name, reason.advice),
            Class::Withheld if first => log::info!("{}: {}", reason.name, reason.advice),
            _ => {}
        }
    }

    pub fn sent(&self) -> u64 {
        self.sent.load(Relaxed)
    }

    pub fn folded(&self) -> u64 {
        self.folded.load(Relaxed)
    }

    /// The total for each reason of `class` that has occurred.
    pub fn missing(&self, class: Class) -> Vec<(Reason, u64)> {
        let missing = self.lock();
        let of_class = missing.iter().filter(|(reason, _)| reason.class == class);
        of_class.map(|(&reason, &total)| (reason, total)).collect()
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<Reason, u64>> {
        self.missing.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The one-line summary: `12 spans sent, 3 calls folded, 2 lost (ring_full 2), 0 withheld`.
impl fmt::Display for Account {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} spans sent, {} calls folded",
            self.sent(),
            self.folded()
        )?;
        for (class, label) in [(Class::Lost, "lost"), (Class::Withheld, "withheld")] {
            let reasons = self.missing(class);
            let total: u64 = reasons.iter().map(|(_, count)| count).sum();
            write!(f, ", {total} {label}")?;
            if total > 0 {
                let parts: Vec<_> = reasons
                    .iter()
                    .map(|(r, n)| format!("{} {n}", r.name))
                    .collect();
                write!(f, " ({})", parts.join(", "))?;
            }
        }
        Ok(())
    }
}
