//! Puts a trace's spans in drawing order, whatever their parent ids claim.

use std::cmp::Reverse;

use foldhash::{HashMap, HashSet};

use super::span::{Span, SpanId};

/// A longer trace shows its slowest and its failed spans, with their ancestors.
pub const MOST_ROWS: usize = 200;

pub struct Tree {
    pub rows: Vec<Row>,
    /// Spans beyond `MOST_ROWS`.
    pub hidden: usize,
}

pub struct Row {
    pub span: Span,
    /// A stand-in for a parent that never came, as long as its children.
    pub missing: bool,
    /// For each level below the root, down to this row: whether a later sibling follows.
    pub continues: Vec<bool>,
}

pub fn arrange(mut spans: Vec<Span>) -> Tree {
    // An SDK that retries sends a span twice.
    let mut received = HashSet::default();
    spans.retain(|span| received.insert(span.id));
    spans.extend(stand_ins(&spans, &received));
    spans.sort_by_key(|span| (span.start_ns, Reverse(span.end_ns), span.id));
    let parents = parents(&spans);
    let chosen = choose(&spans, &parents);

    // Latest first, which is the order that the stack needs.
    let children = |parent: Option<usize>| {
        let latest_first = chosen.iter().rev().copied();
        let parents = &parents;
        latest_first.filter(move |&index| parents[index] == parent)
    };
    let mut rows = Vec::new();
    let mut stack: Vec<_> = children(None).map(|root| (root, Vec::new())).collect();
    while let Some((index, continues)) = stack.pop() {
        for (from_last, child) in children(Some(index)).enumerate() {
            stack.push((child, [&continues[..], &[from_last > 0]].concat()));
        }
        let span = spans[index].clone();
        rows.push(Row {
            missing: !received.contains(&span.id),
            span,
            continues,
        });
    }
    let hidden = received.len() - rows.iter().filter(|row| !row.missing).count();
    Tree { rows, hidden }
}

fn stand_ins(spans: &[Span], received: &HashSet<SpanId>) -> Vec<Span> {
    let mut missing = HashMap::default();
    for span in spans.iter().filter(|span| !span.remote_parent) {
        if let Some(id) = span.parent.filter(|id| !received.contains(id)) {
            let stand_in = missing.entry(id).or_insert_with(|| Span {
                id,
                service: span.service.clone(),
                start_ns: span.start_ns,
                ..Span::default()
            });
            stand_in.start_ns = stand_in.start_ns.min(span.start_ns);
            stand_in.end_ns = stand_in.end_ns.max(span.end_ns);
        }
    }
    missing.into_values().collect()
}

/// Each span's parent, as an index. A cycle is cut where it is first entered.
fn parents(spans: &[Span]) -> Vec<Option<usize>> {
    let index_of: HashMap<_, _> = spans.iter().map(|span| span.id).zip(0..).collect();
    let parent = |span: &Span| index_of.get(&span.parent?).copied();
    let mut parents: Vec<Option<usize>> = spans.iter().map(parent).collect();
    let mut reached_from = vec![None; spans.len()];
    for start in 0..spans.len() {
        let mut next = Some(start);
        while let Some(index) = next {
            match reached_from[index] {
                None => reached_from[index] = Some(start),
                Some(walk) if walk == start => parents[index] = None,
                Some(_) => break,
            }
            next = parents[index];
        }
    }
    parents
}

/// The indices to draw, ascending; with each, all its ancestors.
fn choose(spans: &[Span], parents: &[Option<usize>]) -> Vec<usize> {
    let mut ranked: Vec<usize> = (0..spans.len()).collect();
    ranked.sort_by_key(|&index| Reverse(spans[index].busy_ns()));
    // Failures go first, but a flood of them must leave room for what was slow.
    let failed = ranked.iter().filter(|&&index| spans[index].failed);
    let mut is_chosen = vec![false; spans.len()];
    let mut room = MOST_ROWS;
    for &index in failed.take(MOST_ROWS / 4).chain(&ranked) {
        let lineage = std::iter::successors(Some(index), |&index| parents[index]);
        let new = lineage.take_while(|&index| !is_chosen[index]);
        let new: Vec<_> = new.take(room + 1).collect();
        if new.len() <= room {
            room -= new.len();
            new.into_iter().for_each(|index| is_chosen[index] = true);
        }
    }
    (0..spans.len()).filter(|&index| is_chosen[index]).collect()
}
