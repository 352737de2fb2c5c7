//! Passing publishes on, and answering them only after the switch has.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use futures_util::{StreamExt, stream::FuturesOrdered};
use tokio::{
    sync::{mpsc, oneshot},
    time::{sleep, timeout},
};
use turnout_client::{Client, Status};
use turnout_wire::{Outcome, Uuid, link};

use super::upstream::{Upstream, renew};
use crate::engine::{Producer, Publish};

/// Each has a connection to the switch. One more is told to try again.
const MAX_PRODUCERS: usize = 1024;
/// Then a producer's connection closes, until its next batch.
const IDLE: Duration = Duration::from_secs(5);
const NOT_SENT: &str = "nothing was sent, so it is safe to try again";
const UNKNOWN: &str = "it may have been accepted, so send it again only under the same Idempotency-Key";

type Done = oneshot::Sender<Vec<Outcome>>;
type Batch = (link::Publish, Done);

pub struct Publishers {
    upstream: Arc<Upstream>,
    producers: HashMap<Uuid, mpsc::UnboundedSender<Batch>>,
}

impl Publishers {
    pub fn new(upstream: Arc<Upstream>) -> Self {
        Self { upstream, producers: HashMap::default() }
    }

    pub fn publish(&mut self, publish: Publish, done: Done) {
        let Some(Producer { id, batch: seq, oldest_unanswered }) = publish.producer else {
            return drop(tokio::spawn(pass_on(self.upstream.clone(), publish, done)));
        };
        if self.producers.get(&id).is_none_or(|producer| producer.is_closed()) {
            self.producers.retain(|_, producer| !producer.is_closed());
            if self.producers.len() >= MAX_PRODUCERS {
                return tracing::warn!(limit = MAX_PRODUCERS, "too many link clients are publishing at once");
            }
            let (producer, batches) = mpsc::unbounded_channel();
            self.producers.insert(id, producer);
            tokio::spawn(stand_in(self.upstream.clone(), id, batches));
        }
        let batch =
            link::Publish { seq, oldest_unanswered, source: publish.source, messages: publish.messages };
        self.producers.get(&id).map(|producer| producer.send((batch, done)));
    }
}

/// For a publisher that has no numbers of its own. The client's numbers make its resends harmless.
async fn pass_on(upstream: Arc<Upstream>, Publish { source, messages, .. }: Publish, mut done: Done) {
    let (count, mut consequence) = (messages.len(), NOT_SENT);
    let answer = async {
        // Held back until then, so that what times out here cannot arrive later.
        let client = upstream.connected().await;
        consequence = UNKNOWN;
        client.publish_all(&source, messages).await.ok()?.await.ok()
    };
    let outcomes = tokio::select! {
        biased;
        () = done.closed() => return,
        outcomes = timeout(upstream.patience, answer) => outcomes.ok().flatten(),
    };
    done.send(outcomes.unwrap_or_else(|| vec![Outcome::Refused(upstream.time_out(consequence)); count])).ok();
}

/// Connects under a link client's own producer id, and passes its batches on under their own numbers. So
/// the switch knows a resend even if this sidecar has restarted since. A batch that gets no answer ends
/// the link client's connection, which tells it to resend.
async fn stand_in(upstream: Arc<Upstream>, producer: Uuid, mut batches: mpsc::UnboundedReceiver<Batch>) {
    let mut options = upstream.options();
    loop {
        let client = Client::start_as(options.borrow_and_update().clone(), producer);
        let (mut answers, mut is_current) = (FuturesOrdered::new(), true);
        while is_current || !answers.is_empty() {
            tokio::select! {
                biased;
                Some((outcomes, done)) = answers.next() => match outcomes {
                    Ok(outcomes) => drop(Done::send(done, outcomes)),
                    Err(_) => return give_up(&upstream),
                },
                Ok(()) = options.changed() => {
                    renew(&client, &options.borrow());
                    is_current = false;
                }
                batch = batches.recv(), if is_current => {
                    let Some((batch, done)) = batch else { return };
                    client.status().wait_for(|status| !matches!(status, Status::Connecting(_))).await.ok();
                    // Its connection has ended, and it could overtake an earlier batch that is resent.
                    if done.is_closed() {
                        continue;
                    }
                    let Ok(answer) = client.relay(batch).await else { return give_up(&upstream) };
                    answers.push_back(async move { (answer.await, done) });
                }
                () = sleep(IDLE), if answers.is_empty() => return,
            }
        }
    }
}

fn give_up(upstream: &Upstream) {
    tracing::warn!(cause = upstream.time_out("it has to resend").message, "a link client's batch failed");
}
