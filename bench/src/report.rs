//! The measurements, as Markdown tables.

use std::time::Duration;

use crate::case::{ALONE, CONTROL, Row, TRACED};

pub fn print(rows: &[Row]) {
    println!("\nThroughput, in requests per second of the server's CPU time:\n");
    let columns = [
        "SDK alone",
        "with kernspan",
        "change (quartiles)",
        "A/A (quartiles)",
        "hooks' tax",
    ];
    table(rows, columns, throughput_cells);

    println!("\nLatency of one request at a time, p50 / p99 in µs:\n");
    table(rows, ["SDK alone", "A/A", "with kernspan"], |row| {
        [ALONE, CONTROL, TRACED].map(|server| {
            let micros = row.latencies[server].iter().map(|t| t.as_secs_f64() * 1e6);
            let [p50, p99] = quantiles(micros, [0.5, 0.99]);
            format!("{p50:.0} / {p99:.0}")
        })
    });

    println!("\nThe agent:\n");
    let columns = ["CPU, of one core", "peak resident", "spans sent", "lost"];
    table(rows, columns, |row| {
        [
            format!("{:.1}%", row.agent_cpu_share * 100.0),
            format!("{:.1} MB", row.agent_peak_bytes as f64 / 1e6),
            row.account.sent.to_string(),
            row.account.lost.to_string(),
        ]
    });
}

fn table<const N: usize>(rows: &[Row], columns: [&str; N], cells: impl Fn(&Row) -> [String; N]) {
    println!("| server, sampled | {} |", columns.join(" | "));
    println!("| --- |{}", " ---: |".repeat(N));
    for row in rows {
        println!("| {} | {} |", row.case, cells(row).join(" | "));
    }
}

fn throughput_cells(row: &Row) -> [String; 5] {
    let tax = row.tax_per_call.mul_f64(row.calls_per_request);
    let rounds: Vec<_> = (row.cpu_per_request.iter())
        .map(|&cpu| throughputs(cpu, tax))
        .collect();
    let [alone] = quantiles(rounds.iter().map(|round| round[ALONE]), [0.5]);
    // Only servers of one round compare: they met the same noise.
    let ratios = |server: usize| {
        let ratios = rounds.iter().map(|round| round[server] / round[ALONE]);
        quantiles(ratios, [0.25, 0.5, 0.75])
    };
    let change = |server| {
        let [low, median, high] = ratios(server).map(|ratio| (ratio - 1.0) * 100.0);
        format!("{median:+.1}% ({low:+.1} to {high:+.1})")
    };
    let (nanos, calls) = (row.tax_per_call.as_nanos(), row.calls_per_request);
    [
        format!("{alone:.0}"),
        format!("{:.0}", alone * ratios(TRACED)[1]),
        change(TRACED),
        change(CONTROL),
        format!("{calls:.1} calls × {nanos} ns"),
    ]
}

/// Each server's requests per CPU second; the untraced ones' as if no agent ran on the host.
fn throughputs(mut cpu_per_request: [Duration; 3], tax: Duration) -> [f64; 3] {
    for untraced in [ALONE, CONTROL] {
        cpu_per_request[untraced] = cpu_per_request[untraced].saturating_sub(tax);
    }
    cpu_per_request.map(|cpu| cpu.as_secs_f64().recip())
}

/// By nearest rank. There must be a value.
fn quantiles<const N: usize>(values: impl Iterator<Item = f64>, shares: [f64; N]) -> [f64; N] {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    shares.map(|share| values[(share * values.len() as f64).ceil() as usize - 1])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tax_counts_against_kernspan() {
        let rates = throughputs([Duration::from_millis(250); 3], Duration::from_millis(125));
        assert_eq!(
            [rates[ALONE], rates[CONTROL], rates[TRACED]],
            [8.0, 8.0, 4.0]
        );
    }

    #[test]
    fn quantiles_are_values_that_were_seen() {
        let values = (1..=9).rev().map(f64::from);
        assert_eq!(
            quantiles(values, [0.25, 0.5, 0.75, 0.99]),
            [3.0, 5.0, 7.0, 9.0]
        );
        assert_eq!(quantiles([4.0].into_iter(), [0.25, 0.99]), [4.0, 4.0]);
    }
}
