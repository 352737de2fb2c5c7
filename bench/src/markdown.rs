//! The results as Markdown: every target first, then each scenario's figures.

use std::fmt::{self, Formatter};

use crate::{
    Results,
    sample::{Measure, RATE},
    scenario::Bound,
    table::{Row, Table, Verdict},
};

/// With more measures than this, they go down the table and the systems across it.
const MAX_COLUMNS: usize = 6;

impl fmt::Display for Results {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { machine, repeats, scale, .. } = self;
        writeln!(f, "Medians of {repeats} on {machine}.\n{}.", self.versions.join("; "))?;
        self.remarks.iter().try_for_each(|remark| writeln!(f, "{remark}"))?;
        if *scale != 1.0 {
            writeln!(f, "**Counts and waits were {scale} times those that the targets are for.**")?;
        }
        writeln!(
            f,
            "\n## Targets\n\n| Work | Figure | Measured | Ratio | Target | Met |\n|{}",
            " --- |".repeat(6)
        )?;
        for table in &self.scenarios {
            for (index, verdict) in table.verdicts.iter().enumerate() {
                writeln!(f, "| {} | {verdict} |", if index == 0 { table.title } else { "" })?;
            }
        }
        writeln!(f, "\n## Figures")?;
        self.scenarios.iter().try_for_each(|table| write!(f, "\n{table}"))
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (system, measure) = self.figure;
        let ratio = self.baseline.zip(self.ratio).map(|((other, other_measure), ratio)| {
            format!("{}x {}", number(ratio), if other == system { other_measure } else { other })
        });
        let (sign, limit) = match self.bound {
            Bound::AtLeast(limit) => ('≥', limit),
            Bound::AtMost(limit) => ('≤', limit),
            Bound::Under(limit) => ('<', limit),
        };
        let (unit, met) =
            (if ratio.is_some() { "x" } else { "" }, if self.is_met { "yes" } else { "**no**" });
        let (median, ratio) = (number(self.median), ratio.unwrap_or_default());
        write!(f, "{system}: {measure} | {median} | {ratio} | {sign} {limit}{unit} | {met}")
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "### {}\n\n{}\n", self.title, self.about)?;
        let line = |first: &str, rest: Vec<String>| [vec![first.to_owned()], rest].concat();
        let mut grid = vec![line("", self.measures.iter().map(ToString::to_string).collect())];
        for row in &self.rows {
            grid.push(line(row.system, self.measures.iter().map(|measure| cell(row, measure)).collect()));
        }
        if self.measures.len() > MAX_COLUMNS {
            grid = (0..grid[0].len())
                .map(|column| grid.iter().map(|line| line[column].clone()).collect())
                .collect();
        }
        grid.insert(1, line("---", vec!["---:".to_owned(); grid[0].len() - 1]));
        grid.iter().try_for_each(|line| writeln!(f, "| {} |", line.join(" | ")))
    }
}

/// A rate comes with its range, which shows how steady the machine was.
fn cell(row: &Row, measure: Measure) -> String {
    let median = row.medians.get(measure).map(|median| number(*median)).unwrap_or_default();
    match row.sorted(measure)[..] {
        [least, .., most] if measure == RATE => format!("{median} ({}–{})", number(least), number(most)),
        _ => median,
    }
}

/// To three digits or so.
pub fn number(value: f64) -> String {
    match value.abs() {
        _ if !value.is_finite() => "?".to_owned(),
        999_500.0.. => format!("{}M", number(value / 1e6)),
        10_000.0.. => format!("{}k", number(value / 1e3)),
        size if size >= 100.0 || size.fract() == 0.0 => format!("{value:.0}"),
        10.0.. => format!("{value:.1}"),
        _ => format!("{value:.2}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_short() {
        let shown = [0.0, 0.237, 12.34, 1234.5, 45_678.0, 999_900.0, 2_345_678.0, f64::NAN].map(number);
        assert_eq!(shown, ["0", "0.24", "12.3", "1234", "45.7k", "1.00M", "2.35M", "?"]);
    }
}
