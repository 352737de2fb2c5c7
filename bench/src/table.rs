//! From samples to medians and verdicts.

use serde::Serialize;

use crate::{
    sample::{Measure, Sample},
    scenario::{Bound, Figure, Scenario, Target},
};

#[derive(Serialize)]
pub struct Table {
    pub name: &'static str,
    pub title: &'static str,
    pub about: String,
    pub measures: Vec<Measure>,
    pub rows: Vec<Row>,
    pub verdicts: Vec<Verdict>,
}

#[derive(Serialize)]
pub struct Row {
    pub system: &'static str,
    pub medians: Sample,
    pub samples: Vec<Sample>,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Verdict {
    pub figure: Figure,
    pub median: f64,
    pub baseline: Option<Figure>,
    pub ratio: Option<f64>,
    pub bound: Bound,
    pub is_met: bool,
}

impl Table {
    /// `samples` has a list for each of the scenario's entrants.
    pub fn new(scenario: &Scenario, samples: Vec<Vec<Sample>>) -> Self {
        let Scenario { name, title, .. } = *scenario;
        let rows =
            scenario.entrants.iter().zip(samples).map(|(entrant, samples)| Row::new(entrant.name, samples));
        let rows: Vec<_> = rows.collect();
        let verdicts = scenario.targets.iter().filter_map(|target| judge(target, &rows)).collect();
        Self {
            name,
            title,
            about: scenario.about.clone(),
            measures: scenario.measures.clone(),
            rows,
            verdicts,
        }
    }
}

impl Row {
    fn new(system: &'static str, samples: Vec<Sample>) -> Self {
        let mut row = Self { system, medians: Sample::new(), samples };
        for measure in row.samples.iter().flat_map(Sample::keys) {
            let values = row.sorted(measure);
            row.medians.insert(measure, values[(values.len() - 1) / 2].midpoint(values[values.len() / 2]));
        }
        row
    }

    pub fn sorted(&self, measure: Measure) -> Vec<f64> {
        let mut values: Vec<_> =
            self.samples.iter().filter_map(|sample| sample.get(measure).copied()).collect();
        values.sort_by(f64::total_cmp);
        values
    }
}

/// `None` if a system that the target names was left out.
fn judge(target: &Target, rows: &[Row]) -> Option<Verdict> {
    let Target { figure, bound, .. } = *target;
    let find = |(system, measure): Figure| {
        rows.iter().find(|row| row.system == system)?.medians.get(measure).copied()
    };
    let median = find(figure)?;
    let ratios = target.baselines.iter().map(|baseline| Some((*baseline, median / find(*baseline)?)));
    let mut ratios: Vec<_> = ratios.collect::<Option<_>>()?;
    ratios.sort_by(|(_, one), (_, other)| one.total_cmp(other));
    let hardest = if matches!(bound, Bound::AtLeast(_)) { ratios.first() } else { ratios.last() };
    let (baseline, ratio) = hardest.copied().unzip();
    Some(Verdict { figure, median, baseline, ratio, bound, is_met: bound.admits(ratio.unwrap_or(median)) })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(system: &'static str, values: &[f64]) -> Row {
        Row::new(system, values.iter().map(|value| Sample::from([("rate", *value)])).collect())
    }

    #[test]
    fn the_median_ignores_order_and_outliers() {
        assert_eq!(row("a", &[900.0, 1.0, 2.0]).medians["rate"], 2.0);
        assert_eq!(row("a", &[900.0, 1.0, 2.0, 3.0]).medians["rate"], 2.5);
    }

    #[test]
    fn a_target_is_judged_against_its_hardest_baseline_and_only_if_all_ran() {
        let rows = [row("ours", &[12.0]), row("low", &[2.0]), row("high", &[4.0])];
        let judged = |target| judge(&target, &rows).map(|verdict| (verdict.ratio, verdict.is_met));
        let ours = |bound| Target::new("ours", "rate", bound);
        assert_eq!(judged(ours(Bound::AtLeast(5.0)).of("low")), Some((Some(6.0), true)));
        assert_eq!(judged(ours(Bound::AtLeast(5.0)).of("low").of("high")), Some((Some(3.0), false)));
        assert_eq!(judged(ours(Bound::AtMost(5.0)).of("low").of("high")), Some((Some(6.0), false)));
        assert_eq!(judged(ours(Bound::Under(12.0))), Some((None, false)));
        assert_eq!(judged(ours(Bound::AtLeast(5.0)).of("low").of("left out")), None);
    }
}
