//! Draws one trace as text: a row for each span, with its duration and a bar in time.

use std::ops::Range;

use console::{Style, measure_text_width as width_of, truncate_str};

use super::{
    span::Span,
    store::Trace,
    tree::{self, Row},
};

const DURATION_WIDTH: usize = 7;
const GAP: &str = "  ";
const BAR_WIDTH: Range<usize> = 8..60;
/// The width to aim for in a pipe, where a long row overruns it and is not cut.
const PIPE_WIDTH: usize = 140;
/// A subject is cut to no less than this; then the rest of the label gives way.
const SHORTEST_SUBJECT: usize = 12;

/// What the output can show.
#[derive(Clone, Copy)]
pub struct Canvas {
    /// `None` unless it is a terminal.
    pub width: Option<usize>,
    pub colour: bool,
}

impl Canvas {
    pub fn of_stdout() -> Self {
        let size = console::Term::stdout().size_checked();
        Self {
            width: size.map(|(_, columns)| columns.into()),
            colour: console::colors_enabled(),
        }
    }

    fn paint(self, style: &Style, text: &str) -> String {
        let style = style.clone().force_styling(self.colour && !text.is_empty());
        style.apply_to(text).to_string()
    }
}

pub fn draw(trace: Trace, canvas: Canvas) -> String {
    let start = trace.spans.iter().map(|span| span.start_ns).min();
    let end = trace.spans.iter().map(|span| span.end_ns).max();
    let time = start.unwrap_or(0)..end.unwrap_or(0);
    let tree = tree::arrange(trace.spans);

    let width = canvas.width.unwrap_or(PIPE_WIDTH);
    let shared = width.saturating_sub(DURATION_WIDTH + 2 * GAP.len());
    let most_for_labels = shared.saturating_sub((width / 5).max(BAR_WIDTH.start));
    let labels = labels(&tree.rows, most_for_labels);
    let widest = labels.iter().map(Label::width).max().unwrap_or(0);
    // At least half, so that the bars of successive traces mostly line up.
    let label_width = widest.max(shared / 2).min(most_for_labels);
    let bar_width = (shared - label_width).min(BAR_WIDTH.end);

    let dim = Style::new().dim();
    let title = format!("trace {:032x}", trace.id);
    let title = canvas.paint(&Style::new().bold(), &title);
    let mut lines = vec![format!("{title}{GAP}{}", duration(time.end - time.start))];
    for (row, label) in tree.rows.iter().zip(labels) {
        let label = label.render(label_width, canvas);
        let padding = " ".repeat(label_width.saturating_sub(width_of(&label)));
        let busy = duration(row.span.busy_ns());
        let busy = if row.missing { "" } else { &busy };
        let bar = canvas.paint(&colour(row), &bar(row, &time, bar_width));
        lines.push(format!(
            "{label}{padding}{GAP}{busy:>DURATION_WIDTH$}{GAP}{bar}"
        ));
    }
    if tree.hidden > 0 {
        lines.push(canvas.paint(&dim, &format!("… {} shorter spans not shown", tree.hidden)));
    }
    if trace.dropped > 0 {
        lines.push(canvas.paint(&dim, &format!("… {} later spans not kept", trace.dropped)));
    }
    let fit = |line: &String| match canvas.width {
        Some(width) => cut_end(line, width) + "\n",
        None => format!("{line}\n"),
    };
    lines.iter().map(fit).collect::<String>() + "\n"
}

/// The left part of a row: `├─ write ×212  /data/orders.db  13 kB`.
struct Label {
    branch: String,
    name: String,
    style: Style,
    subject: String,
    note: String,
    note_style: Style,
}

fn labels(rows: &[Row], room: usize) -> Vec<Label> {
    let mut ancestors: Vec<&Span> = Vec::new();
    let mut labels = Vec::new();
    for row in rows {
        ancestors.truncate(row.continues.len());
        labels.push(Label::new(row, ancestors.last().copied(), room));
        ancestors.push(&row.span);
    }
    labels
}

impl Label {
    fn new(row: &Row, parent: Option<&Span>, room: usize) -> Self {
        let span = &row.span;
        let mut label = Self {
            branch: branch(&row.continues, room / 3),
            name: span.name.to_string(),
            style: Style::new().bold(),
            subject: String::new(),
            note: String::new(),
            note_style: Style::new().dim(),
        };
        if let Some(call) = &span.call {
            label.style = Style::new().yellow();
            label.subject = call.subject.to_string();
            if let Some(fold) = call.fold {
                label.name = format!("{} ×{}", span.name, fold.count);
            }
            if !call.errno.is_empty() {
                (label.note, label.note_style) = (call.errno.to_string(), Style::new().magenta());
            } else if call.bytes > 0 {
                label.note = scaled(call.bytes, &["B", "kB", "MB", "GB", "TB"]);
            }
        } else if parent.is_none_or(|parent| parent.service != span.service) {
            label.subject = format!("[{}]", span.service);
        }
        if row.missing {
            label.name = format!("(span {:016x} not received)", span.id);
            label.style = Style::new().dim();
        }
        if span.failed {
            label.note_style = Style::new().red().bold();
            if label.note.is_empty() {
                label.note = "error".into();
            }
        }
        label
    }

    fn width(&self) -> usize {
        let optional = |text: &str| match width_of(text) {
            0 => 0,
            width => GAP.len() + width,
        };
        width_of(&self.branch)
            + width_of(&self.name)
            + optional(&self.subject)
            + optional(&self.note)
    }

    fn render(mut self, room: usize, canvas: Canvas) -> String {
        if canvas.width.is_some() {
            let excess = self.width().saturating_sub(room);
            let for_subject = width_of(&self.subject).saturating_sub(excess);
            self.subject = cut_start(&self.subject, for_subject.max(SHORTEST_SUBJECT));
            let excess = self.width().saturating_sub(room);
            let for_name = width_of(&self.name).saturating_sub(excess);
            self.name = cut_end(&self.name, for_name.max(SHORTEST_SUBJECT));
        }
        let mut text = canvas.paint(&Style::new().dim(), &self.branch);
        text += &canvas.paint(&self.style, &self.name);
        for part in [self.subject, canvas.paint(&self.note_style, &self.note)] {
            if !part.is_empty() {
                text = text + GAP + &part;
            }
        }
        match canvas.width {
            Some(_) => cut_end(&text, room),
            None => text,
        }
    }
}

/// The tree's lines. Where they would not fit in `room`, the depth stands for the outer ones.
fn branch(continues: &[bool], room: usize) -> String {
    const LEVEL_WIDTH: usize = 3;
    let Some((&own, outer)) = continues.split_last() else {
        return String::new();
    };
    let own = if own { "├─ " } else { "└─ " };
    let most_outer = (room / LEVEL_WIDTH).saturating_sub(1).max(1);
    if outer.len() > most_outer {
        let depth = format!("…{} ", continues.len());
        return format!("{depth:>width$}{own}", width = most_outer * LEVEL_WIDTH);
    }
    let lines = outer.iter().map(|&more| if more { "│  " } else { "   " });
    lines.chain([own]).collect()
}

fn colour(row: &Row) -> Style {
    match &row.span {
        _ if row.missing => Style::new().dim(),
        span if span.failed => Style::new().red(),
        span if span.call.is_some() => Style::new().yellow(),
        _ => Style::new().cyan(),
    }
}

/// Folded calls are shaded from the first to the last: darker, the more of that time they took.
fn bar(row: &Row, time: &Range<u64>, width: usize) -> String {
    const EIGHTHS: [&str; 8] = ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"];
    let span = &row.span;
    let elapsed = span.end_ns - span.start_ns;
    let whole = (time.end - time.start).max(1) as f64;
    let eighths = |ns: u64| (ns as f64 / whole * (width * 8) as f64).round() as usize;
    let offset = (eighths(span.start_ns - time.start) / 8).min(width.saturating_sub(1));
    let length = eighths(elapsed).min((width - offset) * 8).max(1);
    let shade = match span.busy_ns() as f64 / elapsed as f64 {
        _ if row.missing => "·",
        share if share < 0.4 => "░",
        share if share < 0.9 => "▒",
        _ => "█",
    };
    let solid = shade == "█" || length < 8;
    let rest = if solid { EIGHTHS[length % 8] } else { "" };
    " ".repeat(offset) + &shade.repeat(length / 8) + rest
}

fn duration(ns: u64) -> String {
    scaled(ns, &["ns", "µs", "ms", "s"])
}

/// Three digits, in units that each are a thousand of the one before.
fn scaled(amount: u64, units: &[&str]) -> String {
    let (mut value, mut step) = (amount as f64, 0);
    while value >= 999.5 && step + 1 < units.len() {
        (value, step) = (value / 1000.0, step + 1);
    }
    let decimals = match value {
        _ if step == 0 => 0,
        ..9.995 => 2,
        ..99.95 => 1,
        _ => 0,
    };
    format!("{value:.decimals$} {}", units[step])
}

fn cut_end(text: &str, room: usize) -> String {
    match room {
        _ if width_of(text) <= room => text.into(),
        0 => String::new(),
        _ => truncate_str(text, room, "…").into(),
    }
}

fn cut_start(text: &str, room: usize) -> String {
    if width_of(text) <= room {
        return text.into();
    }
    let tails = text.char_indices().rev().map(|(start, _)| &text[start..]);
    let longest = tails.take_while(|tail| width_of(tail) < room).last();
    format!("…{}", longest.unwrap_or_default())
}
