//! The live feed of what the switch does. It costs nothing while nobody listens, and holds no bodies.

use std::ops::Range;

use jiff::Timestamp;
use serde::Serialize;
use turnout_wire::{Address, Text, Uuid};

use super::{core::Core, desk::Verdict};
use crate::store::{LaneId, Result, Seq};

#[derive(Debug, Clone, Serialize, utoipa::ToSchema)]
#[serde(untagged)]
pub enum Event {
    /// An accepted message, with a Route for each of its deliveries.
    Ingress {
        id: Uuid,
        source: Address,
        protocol: String,
        sender_masked: String,
        #[schema(value_type = Vec<String>)]
        routes: Vec<Text>,
        ts: Timestamp,
    },
    /// A message that was refused or was a duplicate.
    Discard {
        source: Address,
        reason: &'static str,
        detail: String,
        ts: Timestamp,
    },
    /// `state` is that of a final state, or `retry`.
    Delivery {
        id: Uuid,
        #[schema(value_type = String)]
        route: Text,
        destination: Address,
        state: &'static str,
        ts: Timestamp,
    },
    Plugin {
        #[schema(value_type = String)]
        name: Text,
        up: bool,
        ts: Timestamp,
    },
    ConfigApplied {
        restart_required: Vec<String>,
        ts: Timestamp,
    },
}

impl Event {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Ingress { .. } => "ingress",
            Self::Discard { .. } => "discard",
            Self::Delivery { .. } => "delivery",
            Self::Plugin { .. } => "plugin",
            Self::ConfigApplied { .. } => "config_applied",
        }
    }

    /// `ways` has the Route and destination of each verdict.
    pub fn ingress<'a>(
        id: Uuid,
        source: &Address,
        sender: &str,
        ways: impl Iterator<Item = (&'a Text, &'a Address)>,
        verdicts: &[Verdict],
        ts: Timestamp,
    ) -> Self {
        let protocol = source.protocol().to_owned();
        let sender_masked = format!("{protocol}:{}", masked(sender));
        let routed = ways.zip(verdicts).filter(|(_, verdict)| verdict.is_routed());
        let routes = routed.map(|((route, _), _)| route.clone()).collect();
        Self::Ingress { id, source: source.clone(), protocol, sender_masked, routes, ts }
    }
}

fn masked(sender: &str) -> String {
    match sender.chars().collect::<Vec<_>>().as_slice() {
        [a, b, _, _, _, .., w, x, y, z] => format!("{a}{b}****{w}{x}{y}{z}"),
        _ => "****".to_owned(),
    }
}

impl Core {
    pub fn announce_deliveries(&mut self, lane: LaneId, seqs: Range<Seq>, state: &'static str) -> Result<()> {
        if !self.desk.has_listeners() {
            return Ok(());
        }
        for seq in seqs {
            let id = self.summary(seq)?.map_or(self.stamp.id(seq, self.desk.now), |summary| summary.id);
            self.desk.announce_delivery(id, &self.lanes[lane].key, state);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn short_senders_are_hidden_whole() {
        assert_eq!(super::masked("12345678"), "****");
        assert_eq!(super::masked("é23456789"), "é2****6789");
    }
}
