//! Posts one destination's deliveries, and pauses while it is absent.

use std::{
    collections::BTreeSet,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, SystemTime},
};

use futures_util::{FutureExt, StreamExt};
use reqwest::{Response, header::RETRY_AFTER};
use tokio::{
    sync::watch,
    task::{JoinSet, yield_now},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use turnout_model::Capabilities;
use turnout_wire::{Address, Credit, Delivery, Settlement, Text};

use super::{endpoint::Endpoint, poster::Poster, request, response};
use crate::{
    engine::{Selector, Settler, Subscribe},
    switch::Switch,
    transports::{lease_owner, presence::Backoff},
};

/// For the bodies in flight to one destination. The last one may overdraw it.
const BYTES_IN_FLIGHT: u64 = 16 << 20;
/// A longer response costs its connection, which is otherwise used again.
const MAX_RESPONSE_BYTES: usize = 64 * 1024;
/// The status says that it was delivered, so an ordered Route waits no longer than this for the body.
const WAIT_TO_SETTLE: Duration = Duration::from_millis(1);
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
        sender: Arc::new(Sender { switch: switch.clone(), poster, owner: owner.clone() }),
        settler: Settler::new(&switch.engine, owner),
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
    let Courier { presence, mut requests, mut settler, .. } = courier;
    drop(presence);
    let last_answers = async {
        while let Some(Ok(Attempt { receipt, result, .. })) = requests.join_next().await {
            result
                .into_iter()
                .for_each(|result| settler.settle(receipt, result.unwrap_or(Settlement::Released)));
            settler.flush();
        }
    };
    tokio::select! {
        () = last_answers => {}
        () = async { switch.stopping.cancelled().await; sleep(LAST_ANSWERS).await } => {}
    }
}

struct Attempt {
    receipt: u64,
    bytes: u64,
    /// `None` if it is settled already. The error is why the destination is absent.
    result: Option<Result<Settlement, String>>,
}

struct Courier {
    sender: Arc<Sender>,
    settler: Settler,
    presence: Presence,
    backoff: Backoff,
    requests: JoinSet<Attempt>,
    bytes_in_flight: u64,
}

impl Courier {
    /// Returns on `stop`, when the destination proves absent, or when the store is reopened.
    async fn deliver(&mut self, stop: &CancellationToken) {
        let sender = self.sender.clone();
        let Sender { switch, poster, owner } = &*sender;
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
                Some(Ok(first)) = self.requests.join_next() => {
                    // Answers that have come with it are read first, so that the engine wakes once for all.
                    yield_now().await;
                    match self.settle_finished(first) {
                        Ok(freed) => subscription.grant(freed),
                        Err(cause) => break self.presence.lost(cause),
                    }
                    self.presence.found();
                    self.backoff = Backoff::default();
                }
                deliveries = subscription.next() => {
                    let Some(deliveries) = deliveries else { break };
                    for delivery in deliveries {
                        let (sender, bytes) = (self.sender.clone(), delivery.message.size() as u64);
                        self.bytes_in_flight += bytes;
                        let charge = switch.engine.unsent.charge(delivery.message.size());
                        self.requests.spawn(async move {
                            let _unsent = charge;
                            Attempt { receipt: delivery.receipt, bytes, result: sender.send(delivery).await }
                        });
                    }
                }
            }
        }
        // Dropping it instead would also give back the deliveries whose requests are under way.
        for unsent in subscription.finish().await {
            self.settler.settle(unsent.receipt, Settlement::Released);
        }
    }

    /// Gives the credit that is free again, or why the destination is absent.
    fn settle_finished(&mut self, first: Attempt) -> Result<Credit, String> {
        let (mut freed, mut absence) = (Credit::default(), None);
        let others = std::iter::from_fn(|| self.requests.try_join_next()?.ok());
        for Attempt { receipt, bytes, result } in [first].into_iter().chain(others) {
            freed = Credit { messages: freed.messages + 1, bytes: freed.bytes + bytes };
            let Some(result) = result else { continue };
            let settlement = result.map_err(|cause| absence = Some(cause));
            self.settler.settle(receipt, settlement.unwrap_or(Settlement::Released));
        }
        self.settler.flush();
        self.bytes_in_flight -= freed.bytes;
        absence.map_or(Ok(freed), Err)
    }

    /// Looks for the destination with bare connections, which spend no attempt and no budget.
    async fn await_return(&mut self) {
        loop {
            let (wait, sender) = (self.backoff.next_wait(), self.sender.clone());
            let mut looking = pin!(sleep(wait).then(|()| sender.poster.listens()));
            let listens = loop {
                tokio::select! {
                    biased;
                    Some(Ok(late)) = self.requests.join_next() => drop(self.settle_finished(late)),
                    listens = &mut looking => break listens,
                }
            };
            if listens {
                return;
            }
        }
    }
}

struct Sender {
    switch: Switch,
    poster: Poster,
    owner: Text,
}

impl Sender {
    async fn send(&self, delivery: Delivery) -> Option<Result<Settlement, String>> {
        let Poster { client, url, signer, redactor, timeout: limit, .. } = &self.poster;
        let now = jiff::Timestamp::now().as_second();
        let headers = match request::headers(&delivery, &self.switch.config(), signer, now) {
            Ok(headers) => headers,
            Err(detail) => return Some(Ok(Settlement::Rejected { detail })),
        };
        match client.post(url.clone()).headers(headers).body(delivery.message.body).send().await {
            Ok(response) if response.status().is_success() => {
                let mut body = pin!(start_of_body(response));
                if timeout(WAIT_TO_SETTLE, &mut body).await.is_ok() {
                    return Some(Ok(Settlement::Delivered));
                }
                Settler::new(&self.switch.engine, self.owner.clone())
                    .settle(delivery.receipt, Settlement::Delivered);
                body.await;
                None
            }
            Ok(response) => {
                let (status, retry_after) = (response.status(), response.headers().get(RETRY_AFTER).cloned());
                let retry_after = retry_after.as_ref().and_then(|value| value.to_str().ok());
                let text = redactor.clean(&String::from_utf8_lossy(&start_of_body(response).await));
                Some(Ok(response::refusal(status, retry_after, &text, SystemTime::now())))
            }
            Err(error) => {
                let (is_absent, timed_out) = (error.is_connect(), error.is_timeout());
                let cause = redactor.clean(&anyhow::Error::new(error.without_url()).root_cause().to_string());
                if is_absent {
                    return Some(Err(cause));
                }
                let detail = match timed_out {
                    true => format!("no answer within {}", humantime::format_duration(*limit)),
                    false => format!("no answer: {cause}"),
                };
                Some(Ok(Settlement::Failed { detail, after: Duration::ZERO }))
            }
        }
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
