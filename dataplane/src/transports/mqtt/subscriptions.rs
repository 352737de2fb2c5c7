//! Keeps the broker's subscriptions equal to the Routes' sources.
//!
//! The session outlives the switch and MQTT cannot list its subscriptions, so the store keeps every
//! filter from before it is subscribed until after it is unsubscribed.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use mqtt_proto::{
    Pid, QoS, TopicFilter,
    v5::{RetainHandling, Subscribe, SubscribeReasonCode, SubscriptionOptions, Unsubscribe},
};
use turnout_model::{Config, MqttVersion, mqtt_can_carry as can_carry};

use super::connection::Connection;
use crate::engine::Engine;

/// Packet ids from here up are for subscribing, and those below for publishing.
pub const FIRST_PID: u16 = 0x8000;
/// The most that some hosted brokers take.
const FILTERS_PER_PACKET: usize = 8;
const OPTIONS: SubscriptionOptions = SubscriptionOptions {
    max_qos: QoS::Level1,
    no_local: true,
    retain_as_published: false,
    retain_handling: RetainHandling::DoNotSend,
};

type Filters = BTreeSet<String>;

/// The wildcard filters that match a topic. In MQTT, `a/#` also matches `a`.
fn wildcards_over(topic: &str) -> impl Iterator<Item = String> {
    let parents = topic.match_indices('/').map(|(at, _)| &topic[..at]).chain([topic]);
    parents.map(|parent| format!("{parent}/#")).chain((!topic.starts_with('$')).then(|| "#".to_owned()))
}

/// No two of them overlap, since a broker may send a message once for each filter that matches.
fn filters_for<'a>(endpoints: impl Iterator<Item = &'a str>) -> Filters {
    let as_filter =
        |endpoint: &str| endpoint.strip_suffix('*').map_or(endpoint.into(), |stem| format!("{stem}#"));
    let all: Filters = endpoints.map(as_filter).collect();
    let is_covered =
        |filter: &String| wildcards_over(filter).any(|wider| wider != *filter && all.contains(&wider));
    all.iter().filter(|filter| !is_covered(filter)).cloned().collect()
}

pub struct Subscriptions {
    engine: Engine,
    key: String,
    version: MqttVersion,
    /// As in the store: all that the broker may hold.
    held: Filters,
    /// Held under the other MQTT version. Subscribing again need not change their options.
    outdated: Filters,
    wanted: Filters,
    /// The filters of each SUBSCRIBE that is not yet answered, and none for an UNSUBSCRIBE.
    unanswered: HashMap<Pid, Vec<TopicFilter>>,
    refused: BTreeMap<String, SubscribeReasonCode>,
    last_pid: u16,
}

impl Subscriptions {
    pub async fn load(engine: &Engine, key: String, version: MqttVersion) -> anyhow::Result<Self> {
        let kept = engine.state_under(key.clone()).await?.pop();
        let kept = kept.map(|(_, json)| serde_json::from_slice(&json)).transpose()?;
        let (held_under, held): (MqttVersion, Filters) = kept.unwrap_or_default();
        let outdated = if held_under == version { Filters::new() } else { held.clone() };
        let (wanted, unanswered, refused) = Default::default();
        Ok(Self {
            engine: engine.clone(),
            key,
            version,
            held,
            outdated,
            wanted,
            unanswered,
            refused,
            last_pid: 0,
        })
    }

    pub fn were_any_held(&self) -> bool {
        !self.held.is_empty()
    }

    fn save(&self) -> impl Future<Output = Result<(), turnout_wire::Fault>> + use<> {
        let json = serde_json::json!([self.version, self.held]).to_string();
        self.engine.set_state(self.key.clone(), (!self.held.is_empty()).then(|| json.into()))
    }

    pub async fn follow(
        &mut self,
        config: &Config,
        protocol: &str,
        connection: &mut Connection,
    ) -> anyhow::Result<()> {
        // Such a Route is invalid on a replicated Switch, but may still stand under its last valid spec.
        let sources =
            config.routes().filter(|_| config.settings.replicas == 1).flat_map(|route| &route.spec.sources);
        let wanted = filters_for(
            sources.filter(|source| source.protocol() == protocol).map(|source| source.endpoint()),
        );
        if !wanted.is_subset(&self.held) || !self.outdated.is_empty() {
            self.held.extend(wanted.iter().cloned());
            self.save().await?;
        }
        let outdated = std::mem::take(&mut self.outdated);
        self.unsubscribe(outdated.into_iter().collect(), connection)?;
        // The new before the old, so that a topic that both match is never without one.
        self.subscribe(wanted.difference(&self.wanted).cloned().collect(), connection)?;
        self.unsubscribe(self.held.difference(&wanted).cloned().collect(), connection)?;
        self.refused.retain(|filter, _| wanted.contains(filter));
        self.wanted = wanted;
        Ok(())
    }

    /// The broker's rules may have changed since it refused.
    pub fn ask_again(&mut self, connection: &mut Connection) -> anyhow::Result<()> {
        self.subscribe(self.refused.keys().cloned().collect(), connection)
    }

    fn subscribe(&mut self, filters: Vec<String>, connection: &mut Connection) -> anyhow::Result<()> {
        let impossible = filters.iter().filter(|filter| checked(filter).is_none());
        self.refused
            .extend(impossible.map(|filter| (filter.clone(), SubscribeReasonCode::TopicFilterInvalid)));
        for chunk in in_packets(&filters) {
            let topics = chunk.iter().map(|filter| (filter.clone(), OPTIONS)).collect();
            connection.send(Subscribe::new(self.await_answer(chunk)?, topics))?;
        }
        Ok(())
    }

    fn unsubscribe(&mut self, filters: Vec<String>, connection: &mut Connection) -> anyhow::Result<()> {
        for chunk in in_packets(&filters) {
            connection.send(Unsubscribe::new(self.await_answer(Vec::new())?, chunk))?;
        }
        Ok(())
    }

    fn await_answer(&mut self, filters: Vec<TopicFilter>) -> anyhow::Result<Pid> {
        self.last_pid = self.last_pid.wrapping_add(1) | FIRST_PID;
        let pid = Pid::try_from(self.last_pid)?;
        self.unanswered.insert(pid, filters);
        Ok(pid)
    }

    /// A SUBACK, or with no codes an UNSUBACK.
    pub fn answered(&mut self, pid: Pid, codes: &[SubscribeReasonCode]) {
        for (filter, code) in self.unanswered.remove(&pid).into_iter().flatten().zip(codes) {
            let is_granted =
                matches!(code, SubscribeReasonCode::GrantedQoS1 | SubscribeReasonCode::GrantedQoS2);
            if is_granted || !self.wanted.contains(&*filter) {
                self.refused.remove(&*filter);
            } else {
                self.refused.insert(filter.to_string(), *code);
            }
        }
        if self.unanswered.is_empty() && self.held != self.wanted {
            self.held = self.wanted.clone();
            // If this is lost, the next connection only unsubscribes once more.
            drop(self.save());
        }
    }

    /// `None` until the broker has answered all, and then what it refused, if anything.
    pub fn outcome(&self) -> Option<Result<(), String>> {
        self.unanswered.is_empty().then(|| match self.refused.first_key_value() {
            Some((filter, code)) => Err(format!("cannot subscribe to {filter:?} at QoS 1: {code:?}")),
            None => Ok(()),
        })
    }

    pub fn covers(&self, topic: &str) -> bool {
        self.wanted.contains(topic) || wildcards_over(topic).any(|filter| self.wanted.contains(&filter))
    }
}

fn checked(filter: &str) -> Option<TopicFilter> {
    TopicFilter::try_from(filter).ok().filter(|parsed| can_carry(parsed) && !parsed.is_shared())
}

fn in_packets(filters: &[String]) -> Vec<Vec<TopicFilter>> {
    let filters: Vec<_> = filters.iter().filter_map(|filter| checked(filter)).collect();
    filters.chunks(FILTERS_PER_PACKET).map(<[_]>::to_vec).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_source_that_another_covers_gets_no_filter_of_its_own() {
        for (sources, filters) in [
            (&["a", "a/*", "a/b", "a/b/*", "ab", "b/c"][..], &["a/#", "ab", "b/c"][..]),
            (&["*", "a/*", "b", "/", "$SYS/load/*", "$SYS/load/x"], &["#", "$SYS/load/#"]),
        ] {
            assert_eq!(Vec::from_iter(filters_for(sources.iter().copied())), filters);
        }
    }
}
