//! Posts one destination's deliveries, and pauses while it is absent.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, SystemTime},
};

use futures_util::StreamExt;
use reqwest::{Response, header::RETRY_AFTER};
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use turnout_model::Capabilities;
use turnout_wire::{Address, Credit, Delivery, Settlement, Text};

use super::{endpoint::Endpoint, poster::Poster, request, response};
use crate::{
    engine::{Selector, Subscribe},
    switch::Switch,
    transports::{lease_owner, presence::Backoff},
};

/// For the bodies in flight to one destination. The last one may overdraw it.
const BYTES_IN_FLIGHT: u64 = 16 << 20;
/// A longer response costs its connection, which is otherwise used again.
const MAX_RESPONSE_BYTES: usize = 64 * 1024;
/// How long a stopping switch waits for answers. What has none by then is sent again after the restart.
const LAST_ANSWERS: Duration = Duration::from_secs(10);

/// One courier's entry among the absent destinations of its transport.
pub struct Presence {
    destination: Address,
    courier: u64,
    absent: watch::Sender<BTreeSet<u64>>,
    cause: Option<String>,
}

impl Presence {
    pub fn new(destination: Address, absent: watch::Sender<BTreeSet<u64>>) -> Self {
        static COURIERS: AtomicU64 = AtomicU64::new(0);
        Self { destination, courier: COURIERS.fetch_add(1, Ordering::Relaxed), absent, cause: None }
    }

    fn lost(&mut self, cause: String) {
        self.absent.send_if_modified(|absent| absent.insert(self.courier));
        if self.cause.as_ref() != Some(&cause) {
            tracing::warn!(destination = %self.destination, cause, "destination absent");
            self.cause = Some(cause);
        }
    }

    fn found(&mut self) {
        if self.cause.take().is_some() {
            self.absent.send_if_modified(|absent| absent.remove(&self.courier));
            tracing::info!(destination = %self.destination, "destination back");
        }
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        self.absent.send_if_modified(|absent| absent.remove(&self.courier));
    }
}

pub async fn run(switch: Switch, endpoint: Endpoint, mut presence: Presence, stop: CancellationToken) {
    let poster = match Poster::new(endpoint) {
        Ok(poster) => poster,
        Err(error) => {
            presence.lost(format!("{error:#}"));
            return stop.cancelled().await;
        }
    };
    let owner = lease_owner(presence.destination.protocol());
    let mut courier = Courier {
        sender: Arc::new(Sender { switch: switch.clone(), poster, owner }),
        presence,
        backoff: Backoff::default(),
        requests: JoinSet::new(),
        bytes_in_flight: 0,
    };
    loop {
        courier.deliver(&stop).await;
        if stop.run_until_cancelled(courier.await_return()).await.is_none() {
            break;
        }
    }
    drop(courier.presence);
    tokio::select! {
        _ = courier.requests.join_all() => {}
        () = async { switch.stopping.cancelled().await; sleep(LAST_ANSWERS).await } => {}
    }
}

struct Courier {
    sender: Arc<Sender>,
    presence: Presence,
    backoff: Backoff,
    /// Each settles its own delivery, and gives the body's size and whether it reached the destination.
    requests: JoinSet<(u64, Result<(), String>)>,
    bytes_in_flight: u64,
}

impl Courier {
    /// Returns on `stop`, when the destination proves absent, or when the store is reopened.
    async fn deliver(&mut self, stop: &CancellationToken) {
        let Sender { switch, poster, owner } = &*self.sender;
        let mut subscription = switch.engine.subscribe(Subscribe {
            selector: Selector::Destination(self.presence.destination.clone()),
            owner: owner.clone(),
            lease: None,
            capabilities: Capabilities { attachments: false, ..Capabilities::default() },
            credit: Credit {
                messages: poster.concurrency.saturating_sub(self.requests.len() as u32),
                bytes: BYTES_IN_FLIGHT.saturating_sub(self.bytes_in_flight),
            },
        });
        loop {
            tokio::select! {
                biased;
                () = stop.cancelled() => break,
                Some(Ok((bytes, reached))) = self.requests.join_next() => {
                    self.bytes_in_flight -= bytes;
                    if let Err(cause) = reached {
                        self.presence.lost(cause);
                        break;
                    }
                    self.presence.found();
                    self.backoff = Backoff::default();
                    subscription.grant(Credit { messages: 1, bytes });
                }
                deliveries = subscription.next() => {
                    let Some(deliveries) = deliveries else { break };
                    for delivery in deliveries {
                        let (sender, bytes) = (self.sender.clone(), delivery.message.size() as u64);
                        self.bytes_in_flight += bytes;
                        let charge = switch.engine.unsent.charge(delivery.message.size());
                        self.requests.spawn(async move {
                            let _unsent = charge;
                            (bytes, sender.send(delivery).await)
                        });
                    }
                }
            }
        }
        // Dropping it instead would also give back the deliveries whose requests are under way.
        for unsent in subscription.finish().await {
            self.sender.settle(&unsent, Settlement::Released);
        }
    }

    /// Looks for the destination with bare connections, which spend no attempt and no budget.
    async fn await_return(&mut self) {
        loop {
            sleep(self.backoff.next_wait()).await;
            if self.sender.poster.listens().await {
                break;
            }
        }
        while let Some(Ok((bytes, _))) = self.requests.try_join_next() {
            self.bytes_in_flight -= bytes;
        }
    }
}

struct Sender {
    switch: Switch,
    poster: Poster,
    owner: Text,
}

impl Sender {
    fn settle(&self, delivery: &Delivery, settlement: Settlement) {
        let receipts = std::iter::once(delivery.receipt..delivery.receipt + 1).collect();
        self.switch.engine.settle(self.owner.clone(), receipts, settlement);
    }

    /// Settles the delivery. The error is why the destination is absent.
    async fn send(&self, delivery: Delivery) -> Result<(), String> {
        let Poster { client, url, signer, redactor, timeout: limit, .. } = &self.poster;
        let now = jiff::Timestamp::now().as_second();
        let headers = match request::headers(&delivery, &self.switch.config(), signer, now) {
            Ok(headers) => headers,
            Err(detail) => {
                self.settle(&delivery, Settlement::Rejected { detail });
                return Ok(());
            }
        };
        match client.post(url.clone()).headers(headers).body(delivery.message.body.clone()).send().await {
            Ok(response) if response.status().is_success() => {
                self.settle(&delivery, Settlement::Delivered);
                start_of_body(response).await;
            }
            Ok(response) => {
                let (status, retry_after) = (response.status(), response.headers().get(RETRY_AFTER).cloned());
                let retry_after = retry_after.as_ref().and_then(|value| value.to_str().ok());
                let text = redactor.clean(&String::from_utf8_lossy(&start_of_body(response).await));
                self.settle(&delivery, response::refusal(status, retry_after, &text, SystemTime::now()));
            }
            Err(error) => {
                let (is_absent, timed_out) = (error.is_connect(), error.is_timeout());
                let cause = redactor.clean(&anyhow::Error::new(error.without_url()).root_cause().to_string());
                if is_absent {
                    self.settle(&delivery, Settlement::Released);
                    return Err(cause);
                }
                let detail = match timed_out {
                    true => format!("no answer within {}", humantime::format_duration(*limit)),
                    false => format!("no answer: {cause}"),
                };
                self.settle(&delivery, Settlement::Failed { detail, after: Duration::ZERO });
            }
        }
        Ok(())
    }
}

/// As much as comes promptly: the status has already said all that matters.
async fn start_of_body(mut response: Response) -> Vec<u8> {
    let mut body = Vec::new();
    let reading = async {
        while body.len() < MAX_RESPONSE_BYTES
            && let Ok(Some(chunk)) = response.chunk().await
        {
            body.extend(chunk.iter().take(MAX_RESPONSE_BYTES - body.len()));
        }
    };
    let _ = timeout(Duration::from_secs(2), reading).await;
    body
}
