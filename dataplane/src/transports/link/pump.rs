//! Moving one endpoint's messages from one switch's queue into the other's.
//!
//! A delivery is settled only after the receiving switch has answered, which it does once the message is
//! on its disk. While that switch has no room, deliveries go back to their places with no attempt spent.

use std::sync::atomic::Ordering;

use prometheus::IntGauge;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use turnout_wire::{Address, Credit, Delivery, Fault, Outcome, Settlement};

use super::{Direction, Link};
use crate::transports::presence::Backoff;

/// For all of a link's endpoints together.
const LINK_WINDOW: Credit = Credit { messages: 32 * 1024, bytes: 32 << 20 };
const LARGEST_WINDOW: Credit = Credit { messages: 4096, bytes: 4 << 20 };

/// One endpoint, in one direction. Any error pauses it.
pub(super) trait Way {
    const DIRECTION: Direction;
    type Queue: Queue;

    fn address(&self) -> &Address;
    /// Without credit.
    async fn subscribe(&self) -> Result<Self::Queue, Fault>;
    /// An outcome for each.
    async fn publish(&self, deliveries: Vec<Delivery>) -> Result<Vec<Outcome>, Fault>;
}

/// A subscription. Dropping it gives back what was never taken from it.
pub(super) trait Queue {
    fn grant(&self, credit: Credit);
    /// It can be cancelled.
    async fn take(&mut self) -> Result<Vec<Delivery>, Fault>;
    fn settle(&self, receipts: Vec<u64>, settlement: Settlement);
}

/// How much may be leased at once. After a pause it starts at one message and doubles, so that a queue
/// which is still full costs one refusal.
struct Window {
    size: u32,
    /// Granted, and not yet settled. Bytes go below zero when a message overdraws them.
    messages: u32,
    bytes: i64,
}

impl Window {
    fn new(is_probing: bool) -> Self {
        Self { size: if is_probing { 1 } else { LARGEST_WINDOW.messages }, messages: 0, bytes: 0 }
    }

    /// What to grant now that `settled` is done with.
    fn refill(&mut self, settled: Credit, sharers: usize) -> Credit {
        let sharers = u32::try_from(sharers).unwrap_or(u32::MAX);
        self.size = self.size.saturating_add(settled.messages).min(LARGEST_WINDOW.messages);
        let messages = self.size.min((LINK_WINDOW.messages / sharers).max(1));
        let bytes = (LINK_WINDOW.bytes / u64::from(sharers)).clamp(1, LARGEST_WINDOW.bytes) as i64;
        let left = (
            self.messages.saturating_sub(settled.messages),
            self.bytes.saturating_sub_unsigned(settled.bytes),
        );
        (self.messages, self.bytes) = (messages.max(left.0), bytes.max(left.1));
        Credit { messages: self.messages - left.0, bytes: self.bytes.abs_diff(left.1) }
    }
}

/// Counts in `link_paused_endpoints` until it is dropped.
struct Pause {
    gauge: IntGauge,
    backoff: Backoff,
    cause: Fault,
}

impl Drop for Pause {
    fn drop(&mut self) {
        self.gauge.dec();
    }
}

pub(super) async fn pump<W: Way>(link: &Link, way: W, stop: &CancellationToken) {
    let mut pause = None;
    while let Err(cause) = flow(link, &way, &mut pause, stop).await {
        if stop.is_cancelled() {
            return;
        }
        if pause.as_ref().is_none_or(|pause| pause.cause.code != cause.code) {
            let (endpoint, direction) = (way.address().as_str(), W::DIRECTION.label());
            tracing::warn!(endpoint, direction, cause = cause.to_string(), "a link's endpoint is paused");
            let gauge = link.switch.metrics.link_paused.with_label_values(&[&link.name, direction]);
            gauge.inc();
            pause = Some(Pause { gauge, backoff: Backoff::default(), cause });
        }
        let wait = pause.as_mut().map(|pause| pause.backoff.next_wait()).unwrap_or_default();
        stop.run_until_cancelled(sleep(wait)).await;
    }
}

/// Until `stop`, or there is cause to pause.
async fn flow<W: Way>(
    link: &Link,
    way: &W,
    pause: &mut Option<Pause>,
    stop: &CancellationToken,
) -> Result<(), Fault> {
    let Some(queue) = stop.run_until_cancelled(way.subscribe()).await else { return Ok(()) };
    let (mut queue, mut window, mut settled) = (queue?, Window::new(pause.is_some()), Credit::default());
    pause.take_if(|pause| !pause.cause.code.may_pass());
    loop {
        queue.grant(window.refill(settled, link.pumps.load(Ordering::Relaxed)));
        let Some(deliveries) = stop.run_until_cancelled(queue.take()).await else { return Ok(()) };
        let deliveries = deliveries?;
        let receipts: Vec<_> = deliveries.iter().map(|delivery| delivery.receipt).collect();
        settled = Credit::cost_of(&deliveries);
        let outcomes = way.publish(deliveries).await;
        let outcomes = outcomes.unwrap_or_else(|fault| vec![Outcome::Refused(fault); receipts.len()]);
        conclude(link, way, &queue, &receipts, &outcomes)?;
        *pause = None;
    }
}

fn refusal(outcome: &Outcome) -> Option<&Fault> {
    if let Outcome::Refused(fault) = outcome { Some(fault) } else { None }
}

/// Settles each delivery by its outcome. The error is a refusal that may pass.
fn conclude<W: Way>(
    link: &Link,
    way: &W,
    queue: &W::Queue,
    receipts: &[u64],
    outcomes: &[Outcome],
) -> Result<(), Fault> {
    let (mut receipts, mut result) = (receipts.iter().copied(), Ok(()));
    let (endpoint, direction) = (way.address().as_str(), W::DIRECTION.label());
    for alike in outcomes.chunk_by(|a, b| refusal(a) == refusal(b)) {
        let (settlement, outcome) = match refusal(&alike[0]) {
            None => (Settlement::Delivered, "accepted"),
            Some(fault) if fault.code.may_pass() => {
                result = Err(fault.clone());
                (Settlement::Released, "deferred")
            }
            Some(fault) => {
                let (count, detail) = (alike.len(), fault.to_string());
                tracing::warn!(
                    endpoint,
                    direction,
                    count,
                    cause = detail,
                    "refused messages are now dead letters"
                );
                (Settlement::Rejected { detail }, "refused")
            }
        };
        let counter = link.switch.metrics.link_messages.with_label_values(&[&link.name, direction, outcome]);
        counter.inc_by(alike.len() as u64);
        queue.settle(receipts.by_ref().take(alike.len()).collect(), settlement);
    }
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn after_a_pause_the_window_starts_at_one_message_and_doubles() {
        let (mut window, mut settled) = (Window::new(true), Credit::default());
        let mut sizes = Vec::new();
        for _ in 0..15 {
            settled = Credit { messages: window.refill(settled, 1).messages, bytes: 0 };
            sizes.push(settled.messages);
        }
        assert_eq!((&sizes[..4], sizes[14]), (&[1, 2, 4, 8][..], LARGEST_WINDOW.messages));
    }

    #[test]
    fn many_endpoints_share_the_links_memory_and_an_overdraft_is_made_good() {
        let mut window = Window::new(false);
        assert_eq!(window.refill(Credit::default(), 1024), Credit { messages: 32, bytes: 32 << 10 });
        let large = Credit { messages: 1, bytes: 64 << 20 };
        assert_eq!(window.refill(large, 1024), large);
        assert_eq!(window.refill(Credit { messages: 1, bytes: 1 }, 2048), Credit::default());
    }
}
