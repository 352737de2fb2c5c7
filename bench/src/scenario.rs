//! What a scenario is made of.

use std::rc::Rc;

use anyhow::Result;
use futures_util::future::LocalBoxFuture;
use serde::Serialize;
use turnout_workload::Work;

use crate::{
    sample::{Measure, Sample},
    site::Site,
};

#[derive(Default)]
pub struct Scenario {
    pub name: &'static str,
    pub title: &'static str,
    /// What a reader needs to know of the work.
    pub about: String,
    pub entrants: Vec<Entrant>,
    /// The figures to show.
    pub measures: Vec<Measure>,
    pub targets: Vec<Target>,
    /// It runs once, however many repeats are asked for.
    pub is_slow: bool,
}

impl Scenario {
    /// Keeps the entrants that are asked for, and says whether any is left. An empty list asks for all.
    pub fn narrow(&mut self, names: &[String], words: &[String]) -> bool {
        self.entrants.retain(|entrant| {
            words.is_empty()
                || words.iter().any(|word| entrant.name.to_lowercase().contains(&word.to_lowercase()))
        });
        !self.entrants.is_empty() && (names.is_empty() || names.iter().any(|name| name == self.name))
    }
}

type Runner = dyn for<'a> Fn(&'a Site, Work) -> LocalBoxFuture<'a, Result<Sample>>;

/// A system, set up and driven in one way.
pub struct Entrant {
    pub name: &'static str,
    work: Work,
    runner: Box<Runner>,
}

impl Entrant {
    pub fn new(
        name: &'static str,
        work: Work,
        run: impl AsyncFn(&Site, Work) -> Result<Sample> + 'static,
    ) -> Self {
        let run = Rc::new(run);
        let runner: Box<Runner> = Box::new(move |site, work| {
            let run = run.clone();
            Box::pin(async move { run(site, work).await })
        });
        Self { name, work, runner }
    }

    /// A fast system gets more messages, so that its run is long enough to time.
    pub fn times(mut self, factor: f64) -> Self {
        self.work.count = (f64::from(self.work.count) * factor) as u32;
        self
    }

    pub async fn run(&self, site: &Site) -> Result<Sample> {
        (self.runner)(site, Work { count: site.count(self.work.count), ..self.work }).await
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Bound {
    AtLeast(f64),
    AtMost(f64),
    Under(f64),
}

impl Bound {
    pub fn admits(self, value: f64) -> bool {
        match self {
            Self::AtLeast(least) => value >= least,
            Self::AtMost(most) => value <= most,
            Self::Under(limit) => value < limit,
        }
    }
}

/// An entrant's name, and one of its measures.
pub type Figure = (&'static str, Measure);

/// A bound on a median, or on its ratio to another.
pub struct Target {
    pub figure: Figure,
    pub bound: Bound,
    /// The ratio is to whichever of these makes the bound hardest to meet.
    pub baselines: Vec<Figure>,
}

impl Target {
    pub fn new(entrant: &'static str, measure: Measure, bound: Bound) -> Self {
        Self { figure: (entrant, measure), bound, baselines: Vec::new() }
    }

    /// Times the same measure of another entrant.
    pub fn of(mut self, entrant: &'static str) -> Self {
        self.baselines.push((entrant, self.figure.1));
        self
    }

    /// Times another measure of the same entrant.
    pub fn of_its(mut self, measure: Measure) -> Self {
        self.baselines.push((self.figure.0, measure));
        self
    }
}
