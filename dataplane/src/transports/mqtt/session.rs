//! One connection to the broker, from its CONNACK to its end.

use std::{sync::Arc, time::Duration};

use anyhow::{bail, ensure};
use mqtt_proto::{
    Pid, QoS,
    v5::{Packet, Puback, Publish},
};
use tokio::{
    sync::watch,
    time::{Instant, Interval, MissedTickBehavior, interval_at, sleep_until},
};
use tokio_util::sync::CancellationToken;
use turnout_model::{Config, MqttVersion};
use turnout_wire::{Code, Fault};

use super::{
    broker::Broker,
    codec::{Incoming, reason},
    connection::{Connection, KEEP_ALIVE_SECONDS},
    echoes::Echoes,
    intake::{Arrival, Intake},
    outbox::{Outbox, Suspects},
    subscriptions::Subscriptions,
    translate,
};
use crate::{followers::Follower, switch::Switch, transports::presence::TransportUp};

/// How long a session that is closing waits for its last commits and PUBACKs.
const CLOSING_TIME: Duration = Duration::from_secs(5);
/// Runs only while something is waiting for time to pass.
const RECHECK: Duration = Duration::from_millis(250);

pub struct Session<'a> {
    switch: &'a Switch,
    broker: &'a Broker,
    configs: watch::Receiver<Arc<Config>>,
    follower: Follower,
    /// The config whose subscriptions the broker has yet to answer.
    unanswered: Option<Arc<Config>>,
    connection: Connection,
    ping_period: Duration,
    subscriptions: Subscriptions,
    echoes: Echoes,
    intake: Intake,
    outbox: Outbox,
    /// The last outcome of subscribing that was reported.
    reported: Option<Result<(), String>>,
}

fn every(period: Duration) -> Interval {
    let mut ticks = interval_at(Instant::now() + period, period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticks
}

impl<'a> Session<'a> {
    pub async fn open(switch: &'a Switch, broker: &'a Broker) -> anyhow::Result<Self> {
        let client_id = broker.client_id(&switch.stores.local).await?;
        let key = |part| broker.state_key(&client_id, part);
        let (connection, answer) = broker.connect(&client_id).await?;
        let subscriptions = Subscriptions::load(&switch.stores.local, key("filters"), broker.version).await?;
        if subscriptions.were_any_held() && !answer.session_present {
            let cause = "the broker kept no session, so what was published meanwhile will not arrive";
            tracing::warn!(transport = &*broker.name, client_id, cause, "session lost");
        }
        let keep_alive = answer.properties.server_keep_alive.filter(|seconds| *seconds > 0);
        let keep_alive = keep_alive.unwrap_or(KEEP_ALIVE_SECONDS).min(KEEP_ALIVE_SECONDS);
        Ok(Self {
            switch,
            broker,
            configs: switch.watch_config(),
            follower: switch.followers.join(),
            unanswered: None,
            connection,
            ping_period: Duration::from_secs(keep_alive.into()) / 2,
            subscriptions,
            echoes: Echoes::load(switch, key("echoes")).await?,
            intake: Intake::new(switch.engine.clone()),
            outbox: Outbox::new(switch, broker, &answer.properties),
            reported: None,
        })
    }

    /// Returns without an error on `stop`, and when messages that were left with the broker can be taken.
    pub async fn run(
        mut self,
        up: &mut TransportUp,
        suspects: &mut Suspects,
        stop: &CancellationToken,
    ) -> anyhow::Result<()> {
        let ended = self.exchange(up, suspects, stop).await;
        up.set(false);
        match &ended {
            Ok(()) => self.connection.close().await,
            Err(cause) => self.outbox.abandon(cause, suspects),
        }
        self.intake.salvage().await;
        ended
    }

    async fn exchange(
        &mut self,
        up: &mut TransportUp,
        suspects: &mut Suspects,
        stop: &CancellationToken,
    ) -> anyhow::Result<()> {
        let (mut keep_alive, mut recheck) = (every(self.ping_period), every(RECHECK));
        let mut closing = None;
        self.follow_routes().await?;
        loop {
            self.take_packets(suspects)?;
            self.report(up);
            let has_caught_up = self.intake.is_closed() && self.intake.is_idle();
            if closing.is_none() && (stop.is_cancelled() || has_caught_up) {
                closing = Some(Instant::now() + CLOSING_TIME);
                self.intake.close();
                // A transport may go together with its Routes, and then the broker must stop queueing.
                self.follow_routes().await?;
            }
            if closing.is_none() {
                self.send_deliveries(suspects).await?;
            } else if self.intake.is_idle() && !self.outbox.has_in_flight() && !self.echoes.are_unconfirmed()
            {
                return Ok(());
            }
            if self.echoes.are_unconfirmed() && !self.connection.awaits_pong() {
                self.ping()?;
            }
            let may_read = !self.intake.is_full() || self.intake.is_stalled();
            tokio::select! {
                read = self.connection.transfer(may_read) => read?,
                committed = self.intake.commit() => {
                    committed.pids.into_iter().try_for_each(|pid| self.connection.send(Puback::new_success(pid)))?;
                    self.echoes.note_acknowledged(committed.echoes);
                }
                filled = self.outbox.fill(), if closing.is_none() => filled?,
                _ = self.configs.changed() => self.follow_routes().await?,
                _ = keep_alive.tick() => self.keep_alive()?,
                _ = recheck.tick(), if !may_read || self.echoes.are_expected() => self.recheck_echoes()?,
                () = stop.cancelled(), if closing.is_none() => {}
                () = sleep_until(closing.unwrap_or_else(Instant::now)), if closing.is_some() => return Ok(()),
            }
        }
    }

    async fn follow_routes(&mut self) -> anyhow::Result<()> {
        let config = self.unanswered.insert(self.configs.borrow_and_update().clone());
        self.subscriptions.follow(config, &self.broker.name, &mut self.connection).await
    }

    /// The transport is up once every subscription is granted.
    fn report(&mut self, up: &mut TransportUp) {
        let outcome = self.subscriptions.outcome();
        match &outcome {
            None => return,
            _ if outcome == self.reported => {}
            Some(Ok(())) => up.up(),
            Some(Err(refusal)) => up.down(refusal),
        }
        self.reported = outcome;
        if let Some(config) = self.unanswered.take() {
            self.follower.caught_up_with(&config);
        }
    }

    fn take_packets(&mut self, suspects: &mut Suspects) -> anyhow::Result<()> {
        let max_body = self.configs.borrow().settings.max_message;
        while let Some(incoming) = self.connection.received(max_body)? {
            match incoming {
                Incoming::Unreadable(pid, fault) => self.arrived(pid, Err(fault)),
                Incoming::Packet(Packet::Publish(publish)) => {
                    ensure!(
                        publish.qos_pid.qos() != QoS::Level2,
                        "the broker sent QoS 2, and we asked for 1"
                    );
                    self.arrived(publish.qos_pid.pid(), Ok(publish));
                }
                Incoming::Packet(Packet::Puback(ack)) => self.outbox.acknowledged(&ack, suspects),
                Incoming::Packet(Packet::Suback(ack)) => self.subscriptions.answered(ack.pid, &ack.topics),
                Incoming::Packet(Packet::Unsuback(ack)) => self.subscriptions.answered(ack.pid, &[]),
                Incoming::Packet(Packet::Pingresp) => self.echoes.note_pong(),
                Incoming::Packet(Packet::Disconnect(notice)) => {
                    bail!(
                        "the broker hung up: {}",
                        reason(notice.reason_code, &notice.properties.reason_string)
                    )
                }
                Incoming::Packet(other) => bail!("the broker sent an unexpected {:?}", other.get_type()),
            }
        }
        self.outbox.flush();
        Ok(())
    }

    fn arrived(&mut self, pid: Option<Pid>, publish: Result<Publish, Fault>) {
        self.echoes.note_arrival();
        if !self.intake.admits(pid) {
            match pid {
                None => self.switch.metrics.count_refused_publish(Code::StoreFull),
                Some(_) => self.switch.metrics.count_refused_request("mqtt", Code::Unavailable),
            }
            return;
        }
        let arrival = publish.and_then(|publish| match publish {
            // Only a replay at subscribe has this flag, whatever the publisher set.
            Publish { retain: true, .. } => Ok(Arrival::Skipped),
            _ if self.echoes.cancel(&publish) => Ok(Arrival::Echo),
            _ => translate::message(&self.broker.name, publish)
                .map(|(from, message)| Arrival::Message(from, message)),
        });
        let arrival = arrival.unwrap_or_else(|fault| {
            self.switch.metrics.count_refused_publish(fault.code);
            tracing::debug!(transport = &*self.broker.name, cause = fault.message, "message refused");
            Arrival::Skipped
        });
        self.intake.push(pid, arrival);
    }

    async fn send_deliveries(&mut self, suspects: &Suspects) -> anyhow::Result<()> {
        if !self.outbox.has_waiting() || self.echoes.are_lagging() {
            return Ok(());
        }
        let publishes = self.outbox.take(suspects);
        if self.broker.version == MqttVersion::V311 {
            let returning = publishes.iter().filter(|publish| self.subscriptions.covers(&publish.topic_name));
            self.echoes.expect(&returning.collect::<Vec<_>>()).await?;
        }
        publishes.into_iter().try_for_each(|publish| self.connection.send(publish))
    }

    fn ping(&mut self) -> anyhow::Result<()> {
        if !self.connection.awaits_pong() {
            self.echoes.note_ping(self.intake.is_idle() && !self.intake.is_closed());
        }
        self.connection.send(Packet::Pingreq)
    }

    fn keep_alive(&mut self) -> anyhow::Result<()> {
        ensure!(!self.outbox.is_overdue(), "the broker does not acknowledge");
        self.connection.check_alive(self.outbox.bytes_in_flight())?;
        self.subscriptions.ask_again(&mut self.connection)?;
        self.ping()
    }

    fn recheck_echoes(&mut self) -> anyhow::Result<()> {
        if self.intake.is_stalled() {
            self.echoes.restart_clocks();
        } else if self.echoes.are_late() && !self.connection.awaits_pong() {
            self.ping()?;
        }
        Ok(())
    }
}
