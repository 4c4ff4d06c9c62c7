//! `cargo xtask chart`: the README's chart, from the benchmark's JSON.

use std::fmt::Write;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::workspace::Workspace;

/// The benchmark's name for a case, and the chart's.
const BARS: &[(&str, &str)] = &[
    ("round trip, spinning", "Rust round trip, spinning"),
    ("round trip, parked", "Rust round trip, parked"),
    ("streaming, spinning", "Rust streaming"),
    ("checkpoint load, filled, warm", "Loading GPT-2, warm"),
    ("Python Queue, filled 4 KiB", "Python Queue, 4 KiB"),
    ("Python connection, filled 4 KiB", "Python connection, 4 KiB"),
    ("Python pipeline, filled with JPEG images", "Loader, real JPEGs"),
    ("Python pipeline, filled with tokenised text", "Loader, real text"),
    ("Python DataLoader, filled images", "Loader, ready-made images"),
    ("Python DataLoader, filled dicts", "Loader, ready-made dicts"),
];

const LEFT: f64 = 190.0;
const TOP: f64 = 36.0;
const ROW: f64 = 26.0;
const PLOT_WIDTH: f64 = 390.0;

#[derive(Deserialize)]
struct Row {
    case: String,
    peer: String,
    speedup: f64,
}

pub fn draw(workspace: &Workspace, results: &Path) -> Result<()> {
    let json = fs::read(results).with_context(|| format!("reading {}", results.display()))?;
    Ok(fs::write(
        workspace.root().join("docs/speed.svg"),
        svg(&serde_json::from_slice::<Vec<_>>(&json)?)?,
    )?)
}

/// Bars start at 1x, on a logarithmic axis, so that a loss points left.
fn svg(rows: &[Row]) -> Result<String> {
    let find = |&(case, label): &(&str, &'static str)| {
        let row = rows.iter().find(|row| row.case == case);
        Ok((label, row.with_context(|| format!("the results lack the case {case:?}"))?))
    };
    let bars: Vec<_> = BARS.iter().map(find).collect::<Result<_>>()?;
    let doublings = bars.iter().map(|(_, row)| row.speedup.log2().ceil()).fold(1.0, f64::max);
    let x_of = |speedup: f64| LEFT + PLOT_WIDTH * speedup.log2() / doublings;
    let bottom = TOP + ROW * bars.len() as f64;

    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 800 {}' width='800' role='img' \
         font-family='sans-serif' font-size='13' fill='#222'>\n\
         <rect width='100%' height='100%' fill='white'/>\n\
         <text x='{LEFT}' y='20' font-weight='bold'>Speedup over the peer, log scale</text>\n",
        bottom + 28.0
    );
    for tick in (0..=doublings as u32).map(|power| 1 << power) {
        let (x, y) = (x_of(f64::from(tick)), bottom + 18.0);
        writeln!(svg, "<path d='M{x:.0} {TOP}V{bottom}' stroke='#e4e4e4'/>")?;
        writeln!(svg, "<text x='{x:.0}' y='{y}' text-anchor='middle'>{tick}x</text>")?;
    }
    for (line, (label, Row { peer, speedup, .. })) in (0..).zip(bars) {
        let (end, y) = (x_of(*speedup), TOP + ROW * (f64::from(line) + 0.5));
        let (before, after, baseline) = (LEFT - 8.0, end.max(LEFT) + 6.0, y + 4.0);
        writeln!(svg, "<path d='M{LEFT} {y}H{end:.0}' stroke='#2f6fb3' stroke-width='16'/>")?;
        writeln!(svg, "<text x='{before}' y='{baseline}' text-anchor='end'>{label}</text>")?;
        writeln!(svg, "<text x='{after:.0}' y='{baseline}'>{speedup:.1}x {peer}</text>")?;
    }
    Ok(svg + "</svg>\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_bar_shows_its_result_and_a_missing_case_is_named() {
        let row =
            |&(case, _): &(&str, _)| Row { case: case.into(), peer: "p".into(), speedup: 4.0 };
        let rows: Vec<_> = BARS.iter().map(row).collect();
        assert_eq!(svg(&rows).unwrap().matches("H580' ").count(), BARS.len());
        assert!(svg(&rows[1..]).unwrap_err().to_string().contains("round trip, spinning"));
    }
}
