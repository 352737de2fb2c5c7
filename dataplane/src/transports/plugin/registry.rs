//! What is known of each plugin, for the admin API and the metrics.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicI64, Ordering},
    },
    time::{Duration, Instant},
};

use prometheus::{GaugeVec, Opts};
use serde::Serialize;
use tokio::sync::watch;
use turnout_wire::{Text, plugin::Capabilities};

use super::socket::Placement;
use crate::{
    engine::{Engine, Event},
    metrics::Family,
    switch::Switch,
    transports::presence::TransportUp,
};

const MAX_GAUGES: usize = 32;
const MAX_GAUGE_NAME: usize = 64;
const GAUGES_LAST: Duration = Duration::from_secs(600);

/// One plugin in RelayFabric's `GET /v1/plugins`.
#[derive(Debug, Clone, Serialize, utoipa::ToSchema)]
pub struct PluginReport {
    pub connected: bool,
    /// From its latest hello.
    pub capabilities: Option<Capabilities>,
    pub gauges: BTreeMap<String, GaugeReport>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, utoipa::ToSchema)]
pub struct GaugeReport {
    pub value: f64,
    pub age_secs: u64,
}

pub struct Plugins {
    pub(super) placement: Placement,
    running: Mutex<BTreeMap<Text, Arc<Plugin>>>,
    next_number: AtomicI64,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Plugins {
    pub(super) fn new(placement: Placement) -> Self {
        // Past all numbers of an earlier run, and still exact for a plugin that keeps it in a double.
        let next_number = jiff::Timestamp::now().as_microsecond().into();
        Self { placement, running: Mutex::default(), next_number }
    }

    /// Greater than all before it. It names a connection, or one attempt to send, so that a result that
    /// is late or from another plugin matches nothing.
    pub(super) fn number(&self) -> i64 {
        self.next_number.fetch_add(1, Ordering::Relaxed)
    }

    pub(super) fn add(&self, switch: &Switch, name: &Text) -> Arc<Plugin> {
        let up = Some(TransportUp::new(&switch.metrics, name));
        let plugin = Arc::new(Plugin {
            name: name.clone(),
            engine: switch.engine.clone(),
            sessions: watch::Sender::default(),
            state: Mutex::new(State { up, ..State::default() }),
        });
        lock(&self.running).insert(name.clone(), plugin.clone());
        plugin
    }

    pub(super) fn remove(&self, name: &str) {
        if let Some(plugin) = lock(&self.running).remove(name) {
            // Now, since the series of a successor may be there by the time its last session ends.
            lock(&plugin.state).up = None;
        }
    }

    /// By name, in the shape of RelayFabric's `GET /v1/plugins`.
    pub fn report(&self) -> BTreeMap<Text, PluginReport> {
        lock(&self.running).iter().map(|(name, plugin)| (name.clone(), plugin.report())).collect()
    }

    pub fn describe(&self, now: &Family) {
        let up = now.gauges("plugin_up", "1 while the plugin is connected", &["plugin"]);
        let values = Opts::new("plugin_gauge", "What the plugin last reported");
        let values = now.add(GaugeVec::new(values, &["plugin", "name"]));
        for (plugin, report) in self.report() {
            up.with_label_values(&[&plugin]).set(report.connected.into());
            for (name, gauge) in &report.gauges {
                values.with_label_values(&[&*plugin, name]).set(gauge.value);
            }
        }
        let counters = |name, help| now.counters(name, help, &["plugin"]);
        let connects = counters("plugin_connects_total", "Hellos accepted");
        let strays = counters("plugin_stray_results_total", "Results that were late or for no send");
        let pauses = counters("plugin_pauses_total", "Times that reading waited for the store");
        for (name, plugin) in lock(&self.running).iter() {
            let counts = lock(&plugin.state).counts;
            for (counter, count) in
                [(&connects, counts.connects), (&strays, counts.stray_results), (&pauses, counts.pauses)]
            {
                counter.with_label_values(&[name]).inc_by(count);
            }
        }
    }
}

pub(super) struct Plugin {
    pub name: Text,
    engine: Engine,
    /// Those that are open, by number, oldest first. The newest gets the sends.
    sessions: watch::Sender<Vec<i64>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    up: Option<TransportUp>,
    capabilities: Option<Capabilities>,
    gauges: Option<GaugeSet>,
    counts: Counts,
}

#[derive(Default, Clone, Copy)]
pub(super) struct Counts {
    connects: u64,
    pub stray_results: u64,
    pub pauses: u64,
}

impl Plugin {
    pub fn cannot_listen(&self, error: anyhow::Error) {
        if let Some(up) = &mut lock(&self.state).up {
            up.down(error);
        }
    }

    /// Returns the open sessions, as they change.
    pub fn join(&self, session: i64, capabilities: Capabilities) -> watch::Receiver<Vec<i64>> {
        let mut state = lock(&self.state);
        state.capabilities = Some(capabilities);
        state.counts.connects += 1;
        if !self.is_connected() {
            state.up.iter_mut().for_each(TransportUp::up);
            self.announce(true);
        }
        self.sessions.send_modify(|sessions| sessions.push(session));
        self.sessions.subscribe()
    }

    /// `fault` is none if the switch ended the session in good order.
    pub fn leave(&self, session: i64, fault: Option<&str>) {
        let mut state = lock(&self.state);
        self.sessions.send_modify(|sessions| sessions.retain(|open| *open != session));
        if !self.is_connected() {
            state.gauges = None;
            state.up.iter_mut().for_each(|up| match fault {
                Some(cause) => up.down(cause),
                None => up.set(false),
            });
            self.announce(false);
        }
    }

    fn announce(&self, up: bool) {
        self.engine.announce(Event::Plugin { name: self.name.clone(), up, ts: jiff::Timestamp::now() });
    }

    pub fn is_connected(&self) -> bool {
        !self.sessions.borrow().is_empty()
    }

    pub async fn disconnected(&self) {
        let _ = self.sessions.subscribe().wait_for(Vec::is_empty).await;
    }

    pub fn set_gauges(&self, reported: &BTreeMap<Text, f64>) {
        let mut state = lock(&self.state);
        state.gauges = self.is_connected().then(|| GaugeSet::new(reported, Instant::now()));
    }

    pub fn count(&self, counter: impl FnOnce(&mut Counts) -> &mut u64) {
        *counter(&mut lock(&self.state).counts) += 1;
    }

    fn report(&self) -> PluginReport {
        let state = lock(&self.state);
        PluginReport {
            connected: self.is_connected(),
            capabilities: state.capabilities,
            gauges: state.gauges.as_ref().map(|gauges| gauges.report(Instant::now())).unwrap_or_default(),
        }
    }
}

struct GaugeSet {
    values: BTreeMap<String, f64>,
    reported: Instant,
}

impl GaugeSet {
    fn new(reported: &BTreeMap<Text, f64>, now: Instant) -> Self {
        let sanitized = |name: &str| {
            let safe = |c: char| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '_' };
            name.chars().take(MAX_GAUGE_NAME).map(safe).collect()
        };
        let usable = reported.iter().filter(|(name, value)| !name.is_empty() && value.is_finite());
        let values = usable.take(MAX_GAUGES).map(|(name, value)| (sanitized(name), *value)).collect();
        Self { values, reported: now }
    }

    fn report(&self, now: Instant) -> BTreeMap<String, GaugeReport> {
        let age = now.saturating_duration_since(self.reported);
        let fresh = self.values.iter().filter(|_| age < GAUGES_LAST);
        fresh.map(|(name, &value)| (name.clone(), GaugeReport { value, age_secs: age.as_secs() })).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_32_finite_gauges_are_kept_under_safe_names() {
        let odd =
            [("A \"é\"\n".into(), 1.5), ("".into(), 1.0), ("B".into(), f64::NAN), ("C".repeat(99), 2.0)];
        let many = (10..99).map(|number| (format!("g{number}"), 0.0));
        let reported = odd.into_iter().chain(many).map(|(name, value)| (name.into(), value)).collect();
        let names: Vec<_> = GaugeSet::new(&reported, Instant::now()).values.into_keys().collect();
        assert_eq!(names[..3], ["a_____", &"c".repeat(64), "g10"]);
        assert_eq!((names.len(), &*names[31]), (32, "g39"));
    }

    #[test]
    fn gauges_age_and_are_hidden_after_ten_minutes() {
        let start = Instant::now();
        let gauges = GaugeSet::new(&[("rssi".into(), -71.0)].into(), start);
        let after = |seconds| gauges.report(start + Duration::from_secs(seconds));
        assert_eq!(after(599)["rssi"], GaugeReport { value: -71.0, age_secs: 599 });
        assert!(after(600).is_empty());
    }
}
