use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use hdrhistogram::Histogram;
use tokio::{
    sync::{Semaphore, mpsc},
    time::timeout,
};
use tokio_util::task::AbortOnDropHandle;

use crate::{Consumer, Latency, Publisher, Report, Work, bodies::Bodies};

/// How long either side may make no progress before the run fails.
const STALL: Duration = Duration::from_secs(60);

struct Run {
    work: Work,
    bodies: Bodies,
    start: Instant,
}

/// Succeeds only if every message arrives intact. `progress` is told how many have so far.
pub async fn run(
    work: Work,
    publisher: impl Publisher,
    consumer: impl Consumer,
    progress: impl FnMut(u32) + Send + 'static,
) -> Result<Report> {
    work.check()?;
    let run = Arc::new(Run { work, bodies: Bodies::new(work.size), start: Instant::now() });
    let publishing = AbortOnDropHandle::new(tokio::spawn(run.clone().publish(publisher)));
    let consuming = AbortOnDropHandle::new(tokio::spawn(run.clone().consume(consumer, progress)));
    let (acknowledged, tally) = tokio::try_join!(async { publishing.await? }, async { consuming.await? })?;
    let seconds = run.start.elapsed().as_secs_f64();
    let messages_per_second = f64::from(work.count) / seconds;
    Ok(Report {
        work,
        seconds,
        messages_per_second,
        bytes_per_second: messages_per_second * work.size as f64,
        latency_ms: Latency::of(&tally.latency),
        publish_latency_ms: Latency::of(&acknowledged),
        duplicates: tally.duplicates,
        foreign: tally.foreign,
    })
}

fn histogram() -> Histogram<u64> {
    Histogram::new_with_max(24 * 3600 * 1_000_000_000, 3).expect("the bounds are valid")
}

struct Tally {
    /// A bit for each message.
    seen: Vec<u64>,
    arrived: u32,
    duplicates: u64,
    foreign: u64,
    latency: Histogram<u64>,
}

impl Run {
    async fn publish(self: Arc<Self>, mut publisher: impl Publisher) -> Result<Histogram<u64>> {
        let (Work { count, window, .. }, batch) = (self.work, self.work.batch());
        let (window, (sent, mut waiting)) = (Semaphore::new(window as usize), mpsc::unbounded_channel());
        let send = async {
            let sent = sent;
            for first in (0..count).step_by(batch as usize) {
                let length = batch.min(count - first);
                let (room, now) = (window.acquire_many(length).await?, self.start.elapsed());
                let acknowledgement = publisher.publish(self.bodies.make(first..first + length, now)).await?;
                sent.send((acknowledgement, now, room)).ok();
            }
            Ok(())
        };
        let collect = async {
            let mut latency = histogram();
            while let Some((acknowledgement, sent_at, _room)) = waiting.recv().await {
                timeout(STALL, acknowledgement)
                    .await
                    .with_context(|| format!("no acknowledgement came for {STALL:?}"))??;
                latency.saturating_record((self.start.elapsed() - sent_at).as_nanos() as u64);
            }
            anyhow::Ok(latency)
        };
        Ok(tokio::try_join!(send, collect)?.1)
    }

    async fn consume(
        self: Arc<Self>,
        mut consumer: impl Consumer,
        mut progress: impl FnMut(u32),
    ) -> Result<Tally> {
        let count = self.work.count;
        let seen = vec![0; count.div_ceil(64) as usize];
        let mut tally = Tally { seen, arrived: 0, duplicates: 0, foreign: 0, latency: histogram() };
        while tally.arrived < count {
            // The clock is read once for all that came together.
            let mut now = None;
            let inspect = |body: &[u8]| {
                self.inspect(body, *now.get_or_insert_with(|| self.start.elapsed()), &mut tally)
            };
            let consumed = timeout(STALL, consumer.consume(inspect)).await;
            consumed.with_context(|| {
                format!("only {} of {count} messages arrived, and none for {STALL:?}", tally.arrived)
            })??;
            progress(tally.arrived);
        }
        timeout(STALL, consumer.finish()).await.context("the last acknowledgements were not confirmed")??;
        Ok(tally)
    }

    fn inspect(&self, body: &[u8], now: Duration, tally: &mut Tally) -> Result<()> {
        let Some(stamp) = self.bodies.verify(body)? else {
            tally.foreign += 1;
            return Ok(());
        };
        let word = tally.seen.get_mut(stamp.number as usize / 64).filter(|_| stamp.number < self.work.count);
        let (word, bit) = (word.context("a message arrived that was never sent")?, 1 << (stamp.number % 64));
        if *word & bit == 0 {
            *word |= bit;
            tally.arrived += 1;
            tally.latency.saturating_record(now.saturating_sub(stamp.made).as_nanos() as u64);
        } else {
            tally.duplicates += 1;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;

    use super::*;

    /// A broker that passes each body through a function.
    struct Pipe(mpsc::UnboundedSender<Bytes>, fn(Bytes) -> Vec<Bytes>);

    impl Publisher for Pipe {
        async fn publish(&mut self, bodies: Vec<Bytes>) -> Result<impl Future<Output = Result<()>> + use<>> {
            bodies.into_iter().flat_map(self.1).try_for_each(|body| self.0.send(body))?;
            Ok(async { Ok(()) })
        }
    }

    impl Consumer for mpsc::UnboundedReceiver<Bytes> {
        async fn consume(&mut self, mut inspect: impl FnMut(&[u8]) -> Result<()> + Send) -> Result<()> {
            inspect(&self.recv().await.context("the pipe ran dry")?)
        }

        async fn finish(self) -> Result<()> {
            Ok(())
        }
    }

    async fn through(broker: fn(Bytes) -> Vec<Bytes>) -> Result<Report> {
        let (sender, receiver) = mpsc::unbounded_channel();
        run(Work { size: 32, count: 101, window: 12 }, Pipe(sender, broker), receiver, |_| {}).await
    }

    #[tokio::test]
    async fn duplicates_and_strangers_are_counted() {
        let report = through(|body| vec!["stranger".into(), body.clone(), body]).await.unwrap();
        assert_eq!((report.duplicates, report.foreign), (100, 101));
    }

    #[tokio::test]
    async fn a_lost_or_altered_message_fails_the_run() {
        let lossy = through(|body| if body[7] == 50 { vec![] } else { vec![body.clone(), body] }).await;
        assert_eq!(lossy.unwrap_err().to_string(), "the pipe ran dry");
        let altered = through(|body| vec![body.slice(..31)]).await;
        assert_eq!(altered.unwrap_err().to_string(), "message 0 arrived altered");
    }
}
