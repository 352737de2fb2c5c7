use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use hdrhistogram::Histogram;
use tokio::{
    sync::{Semaphore, mpsc},
    task::{JoinSet, spawn_blocking},
    time::timeout,
};

use crate::{Consumer, Latency, Publisher, Report, Work, bodies::Bodies, report::histogram};

/// How long either side may make no progress before the run fails.
pub(crate) const STALL: Duration = Duration::from_secs(60);
/// At a fixed rate, waking for every message would take a core from the system that is measured.
const SHORTEST_PAUSE: Duration = Duration::from_micros(200);

/// The publishers share the messages between them, and every consumer must receive them all.
pub struct Group<P, C> {
    pub publishers: Vec<P>,
    pub consumers: Vec<C>,
}

impl<P, C> Group<P, C> {
    pub fn pair(publisher: P, consumer: C) -> Self {
        Self { publishers: vec![publisher], consumers: vec![consumer] }
    }
}

/// Succeeds only if every message arrives intact. `progress` is told how many have so far.
pub async fn run(
    work: Work,
    publisher: impl Publisher,
    consumer: impl Consumer,
    progress: impl FnMut(u32) + Clone + Send + 'static,
) -> Result<Report> {
    run_groups(work, vec![Group::pair(publisher, consumer)], progress).await
}

/// All groups at once, each with messages of its own.
pub async fn run_groups(
    work: Work,
    groups: Vec<Group<impl Publisher, impl Consumer>>,
    progress: impl FnMut(u32) + Clone + Send + 'static,
) -> Result<Report> {
    let (start, messages) = (Instant::now(), u64::from(work.count) * groups.len() as u64);
    let (mut publishing, mut consuming) = (JoinSet::new(), JoinSet::new());
    for Group { publishers, consumers } in groups {
        let run = Run::new(work)?;
        for publisher in publishers {
            publishing.spawn(run.clone().publish(publisher));
        }
        for consumer in consumers {
            consuming.spawn(run.clone().consume(consumer, progress.clone()));
        }
    }
    let (published, consumed) = tokio::try_join!(gather(publishing), gather(consuming))?;
    let seconds = start.elapsed().as_secs_f64();
    let messages_per_second = messages as f64 / seconds;
    Ok(Report {
        work,
        messages,
        seconds,
        messages_per_second,
        bytes_per_second: messages_per_second * work.size as f64,
        latency_ms: Latency::of(
            &consumed.iter().map(|tally| &tally.latency).fold(histogram(), |all, one| all + one),
        ),
        publish_latency_ms: Latency::of(&published.iter().fold(histogram(), |all, one| all + one)),
        duplicates: consumed.iter().map(|tally| tally.duplicates).sum(),
        foreign: consumed.iter().map(|tally| tally.foreign).sum(),
    })
}

/// Ends at the first failure.
async fn gather<T: 'static>(mut tasks: JoinSet<Result<T>>) -> Result<Vec<T>> {
    let mut results = Vec::new();
    while let Some(result) = tasks.join_next().await {
        results.push(result??);
    }
    Ok(results)
}

struct Tally {
    /// A bit for each message.
    seen: Vec<u64>,
    arrived: u32,
    duplicates: u64,
    foreign: u64,
    latency: Histogram<u64>,
}

/// One group's messages. Use it directly to publish them all first and consume them later.
pub struct Run {
    work: Work,
    bodies: Bodies,
    start: Instant,
    /// How many messages the publishers have taken.
    taken: AtomicU32,
}

impl Run {
    pub fn new(work: Work) -> Result<Arc<Self>> {
        work.check()?;
        Ok(Arc::new(Self { work, bodies: Bodies::new(work.size), start: Instant::now(), taken: 0.into() }))
    }

    pub async fn fill(self: &Arc<Self>, publisher: impl Publisher) -> Result<()> {
        tokio::spawn(self.clone().publish(publisher)).await?.map(drop)
    }

    pub async fn drain(self: &Arc<Self>, consumer: impl Consumer) -> Result<()> {
        tokio::spawn(self.clone().consume(consumer, |_| {})).await?.map(drop)
    }

    /// When a message is to be sent, if the rate is fixed.
    fn due(&self, number: u32) -> Option<Duration> {
        Some(Duration::from_secs(number.into()) / self.work.rate?.get())
    }

    /// Waits until some messages are due, and takes them. `None` once all are taken.
    async fn take(&self) -> Result<Option<Range<u32>>> {
        let (next, mut most) = (self.taken.load(Ordering::Relaxed), self.work.batch());
        if let Some(due) = self.due(next) {
            // Tokio's timers count whole milliseconds, which is more than the latency being measured.
            let pause = due.saturating_sub(self.start.elapsed()).max(SHORTEST_PAUSE);
            spawn_blocking(move || thread::sleep(pause)).await?;
            let now = Some(self.start.elapsed());
            most = (next..next.saturating_add(most)).take_while(|number| self.due(*number) <= now).count()
                as u32;
        }
        let end = |first: u32| first.saturating_add(most).min(self.work.count);
        let first = self.taken.update(Ordering::Relaxed, Ordering::Relaxed, end);
        Ok((first < self.work.count).then(|| first..end(first)))
    }

    async fn publish(self: Arc<Self>, mut publisher: impl Publisher) -> Result<Histogram<u64>> {
        let (window, (sent, mut waiting)) =
            (Semaphore::new(self.work.window as usize), mpsc::unbounded_channel());
        let send = async {
            let sent = sent;
            while let Some(numbers) = self.take().await? {
                let (room, now) = (window.acquire_many(numbers.len() as u32).await?, self.start.elapsed());
                let bodies = self.bodies.make(numbers, |number| self.due(number).unwrap_or(now));
                let sending = timeout(STALL, publisher.publish(bodies)).await;
                let acknowledgement =
                    sending.with_context(|| format!("nothing could be sent for {STALL:?}"))??;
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
        run(Work::new(32, 101, 12), Pipe(sender, broker), receiver, |_| {}).await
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

    #[tokio::test]
    async fn publishers_share_a_group_s_messages_and_groups_add_up() {
        let group = || {
            let (sender, receiver) = mpsc::unbounded_channel();
            let publishers = (0..3).map(|_| Pipe(sender.clone(), |body| vec![body])).collect();
            Group { publishers, consumers: vec![receiver] }
        };
        let report = run_groups(Work::new(32, 101, 12), vec![group(), group()], |_| {}).await.unwrap();
        assert_eq!((report.messages, report.duplicates, report.foreign), (202, 0, 0));
    }

    #[tokio::test]
    async fn at_a_fixed_rate_a_message_is_stamped_with_when_it_was_due_and_never_leaves_sooner() {
        let run = Run::new(Work { rate: 1000.try_into().ok(), ..Work::new(32, 20, 12) }).unwrap();
        let (sender, mut receiver) = mpsc::unbounded_channel();
        run.fill(Pipe(sender, |body| vec![body])).await.unwrap();
        assert!(run.start.elapsed() >= Duration::from_millis(19));
        for number in 0..20 {
            let stamp = run.bodies.verify(&receiver.recv().await.unwrap()).unwrap().unwrap();
            assert_eq!(stamp.made, Duration::from_millis(number));
        }
    }
}
