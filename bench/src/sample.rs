//! The figures of one run, and how those of a flow of messages are taken.

use std::collections::BTreeMap;

use anyhow::Result;
use turnout_workload::{Consumer, Group, Publisher, Work, run_groups};

use crate::process::{Server, cpu_seconds};

/// The heading of a figure, with its unit.
pub type Measure = &'static str;
pub type Sample = BTreeMap<Measure, f64>;

pub const MESSAGES: Measure = "Messages";
pub const RATE: Measure = "Messages/s";
pub const RECEIVE_P50: Measure = "p50 ms to receive";
pub const RECEIVE_P99: Measure = "p99 ms to receive";
pub const RECEIVE_MAX: Measure = "Worst ms to receive";
pub const ACK_P50: Measure = "p50 ms to acknowledge";
pub const ACK_P99: Measure = "p99 ms to acknowledge";
pub const SERVER_CPU: Measure = "Server µs/message";
pub const FAR_CPU: Measure = "Far end µs/message";
pub const DRIVER_CPU: Measure = "Driver µs/message";
pub const PEAK: Measure = "Peak MiB";

/// Does the work through `server`. `far_end` is a second process on the messages' path.
pub async fn flow(
    server: &Server,
    far_end: Option<&Server>,
    work: Work,
    groups: Vec<Group<impl Publisher, impl Consumer>>,
) -> Result<Sample> {
    let clocks = || {
        let mut clocks =
            vec![(SERVER_CPU, server.cpu_seconds()?), (DRIVER_CPU, cpu_seconds(std::process::id())?)];
        clocks.extend(far_end.map(Server::cpu_seconds).transpose()?.map(|seconds| (FAR_CPU, seconds)));
        anyhow::Ok(clocks)
    };
    let (before, report, after) = (clocks()?, run_groups(work, groups, |_| {}).await?, clocks()?);
    let messages = report.messages as f64;
    let mut sample = Sample::from([
        (MESSAGES, messages),
        (RATE, report.messages_per_second),
        (RECEIVE_P50, report.latency_ms.p50),
        (RECEIVE_P99, report.latency_ms.p99),
        (RECEIVE_MAX, report.latency_ms.max),
        (ACK_P50, report.publish_latency_ms.p50),
        (ACK_P99, report.publish_latency_ms.p99),
        (PEAK, server.peak_mib()?),
    ]);
    for ((measure, before), (_, after)) in before.into_iter().zip(after) {
        sample.insert(measure, (after - before) * 1e6 / messages);
    }
    Ok(sample)
}
