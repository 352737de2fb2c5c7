//! What a lone message meets while something else goes on.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use tokio::time::{sleep, timeout};

use crate::{Consumer, Latency, Publisher, bodies::Bodies, report::histogram, run::STALL};

const SIZE: usize = 128;
const PAUSE: Duration = Duration::from_millis(1);

/// Sends one message after another until `activity` ends, and times each from publishing to receiving.
pub async fn probe<T>(
    publisher: &mut impl Publisher,
    consumer: &mut impl Consumer,
    activity: impl Future<Output = Result<T>>,
) -> Result<(T, Latency)> {
    let (bodies, is_over) = (Bodies::new(SIZE), Cell::new(false));
    let probing = async {
        let mut latency = histogram();
        for number in 0.. {
            let (start, mut has_arrived) = (Instant::now(), false);
            let acknowledgement =
                publisher.publish(bodies.make(number..number + 1, |_| Duration::ZERO)).await?;
            let arrival = async {
                while !has_arrived {
                    let inspect = |body: &[u8]| {
                        has_arrived |= bodies.verify(body)?.is_some_and(|stamp| stamp.number == number);
                        Ok(())
                    };
                    timeout(STALL, consumer.consume(inspect)).await.context("a probe did not arrive")??;
                }
                Ok(start.elapsed())
            };
            latency.saturating_record(tokio::try_join!(acknowledgement, arrival)?.1.as_nanos() as u64);
            if is_over.get() {
                break;
            }
            sleep(PAUSE).await;
        }
        Ok(Latency::of(&latency))
    };
    tokio::try_join!(async { activity.await.inspect(|_| is_over.set(true)) }, probing)
}
