//! One worker for each Switch. Changes that arrive during a pass are taken together by the next.

mod clients;
mod health;
mod infrastructure;
mod pass;
mod pods;
mod report;
mod traffic;

use std::{sync::Arc, time::Duration};

use anyhow::anyhow;
use tokio::{
    sync::mpsc::UnboundedReceiver,
    task::JoinSet,
    time::{Instant, interval_at, timeout},
};
use turnout_model::{Config, DEFAULT_SWITCH};

use crate::{
    index::{Assignment, Index},
    kubernetes::{Api, Kind, ObjectId, Objects, watch::Listings},
    metrics::Metrics,
    settings::Settings,
};

const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(30);
/// How many requests one worker has in flight.
const CONCURRENCY: usize = 16;

pub struct Context {
    pub api: Api,
    pub index: Arc<Index>,
    pub listings: Listings,
    pub metrics: Metrics,
    pub settings: Settings,
}

/// Starts the workers in `tasks`. Returns only if one of those failed.
pub async fn run(
    context: Context,
    mut assignments: UnboundedReceiver<Assignment>,
    tasks: &mut JoinSet<()>,
) -> anyhow::Error {
    let context = Arc::new(context);
    for namespace in &context.settings.default_switch_namespaces {
        context.index.expect(Kind::Switch.id(namespace, DEFAULT_SWITCH));
    }
    let period = context.settings.resync_interval;
    let mut resync = interval_at(Instant::now() + period, period);
    loop {
        tokio::select! {
            Some(assignment) = assignments.recv() => {
                tasks.spawn(Worker::new(context.clone(), &assignment).run(assignment));
            }
            Some(Err(failure)) = tasks.join_next() => return anyhow!(failure),
            _ = resync.tick() => {
                context.metrics.resyncs.inc();
                context.index.invalidate_all(None);
            }
        }
    }
}

struct Worker {
    context: Arc<Context>,
    switch: ObjectId,
    objects: Objects,
    links: pods::Links,
    /// The last compilation, which spares the next one the expressions that did not change.
    compiled: Option<Config>,
    /// The last that every pod which answered was on.
    store_in_use: Option<turnout_model::StoreSpec>,
}

impl Worker {
    fn new(context: Arc<Context>, assignment: &Assignment) -> Self {
        let objects = Objects { api: context.api.clone(), cache: assignment.cache.clone() };
        Self {
            context,
            switch: assignment.switch.clone(),
            objects,
            links: pods::Links::default(),
            compiled: None,
            store_in_use: None,
        }
    }

    async fn run(mut self, Assignment { wake, .. }: Assignment) {
        // A config compiled from half a listing would drop Routes and Policies that exist.
        self.context.listings.of(&self.switch.namespace).await;
        let mut retry = FIRST_RETRY;
        loop {
            let timer = self.context.metrics.reconcile_duration.start_timer();
            let outcome = self.pass().await;
            timer.observe_duration();
            let result = if outcome.failed { "error" } else { "ok" };
            self.context.metrics.reconciles.with_label_values(&[result]).inc();
            if !self.is_default() && self.context.index.release(&self.switch) {
                return self.forget_gauges();
            }
            let wait = if outcome.failed { outcome.again.min(retry) } else { outcome.again };
            retry = if outcome.failed { (retry * 2).min(LONGEST_RETRY) } else { FIRST_RETRY };
            timeout(wait, wake.notified()).await.ok();
        }
    }

    /// Whether the chart's values ask for this Switch.
    fn is_default(&self) -> bool {
        self.switch.name == DEFAULT_SWITCH
            && self.context.settings.default_switch_namespaces.contains(&self.switch.namespace)
    }

    fn gauge_labels(&self) -> [&str; 2] {
        [&self.switch.namespace, &self.switch.name]
    }

    fn forget_gauges(&self) {
        for gauge in [&self.context.metrics.certificate_expiry, &self.context.metrics.retiring_keys] {
            gauge.remove_label_values(&self.gauge_labels()).ok();
        }
    }
}
