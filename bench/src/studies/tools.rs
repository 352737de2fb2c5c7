//! How long the operator's tools take, and what a message on another Route meets meanwhile.

use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::time::{sleep, timeout};
use turnout_client::{
    Client, Flow,
    wire::{Credit, Message},
};
use turnout_workload::{
    Run, Work, probe,
    turnout::{DESTINATION, SOURCE},
};

use super::backlog::seconds;
use crate::{
    drivers::http,
    process::output,
    sample::{Measure, Sample},
    site::Site,
    systems::{
        manifests::{self, main_route, other_routes, other_source, route},
        switch::{DATA, MANIFESTS, Security, Switch},
    },
};

#[derive(Clone, Copy)]
enum Tool {
    ListPage,
    ListAll,
    Trace,
    Metrics,
    Check,
    Explain,
    Reload,
    Replay,
}

/// Each with its two measures. Replay is last, since it uses up the dead letters.
const TOOLS: [(Tool, Measure, Measure); 8] = {
    macro_rules! named {
        ($($tool:ident $name:literal,)*) => {
            [$((Tool::$tool, concat!($name, ", ms"), concat!($name, ", worst ms on another Route"))),*]
        };
    }
    named! {
        ListPage "`dlq list`",
        ListAll "`dlq list` of all",
        Trace "`trace`",
        Metrics "`/metrics`",
        Check "`check`",
        Explain "`explain`",
        Reload "Reload",
        Replay "`dlq replay`",
    }
};

pub const ROUTES: Measure = "Routes";
pub const LETTERS: Measure = "Dead letters, and as many waiting";
const QUIET: Measure = "No tool, worst ms on another Route";
const MESSAGES_A_ROUTE: u32 = 100;
const DOOMED: &str = "app:bench/doomed";
const REFUSER: &str = "app:bench/refuser";
const TRACED: &str = "traced";

pub fn measures() -> Vec<Measure> {
    let stalls = TOOLS.map(|(_, _, stall)| stall);
    [&[ROUTES, LETTERS][..], &durations(), &[QUIET], &stalls].concat()
}

pub fn durations() -> [Measure; 8] {
    TOOLS.map(|(_, duration, _)| duration)
}

/// The work's count is that of the dead letters, and of the deliveries that wait.
pub async fn measure(site: &Site, work: Work) -> Result<Sample> {
    let routes = work.count.div_ceil(MESSAGES_A_ROUTE);
    let mut resources = [vec![main_route(), route("doomed", DOOMED, REFUSER)], other_routes(routes)].concat();
    let mut switch = Switch::start(site, &resources, Security::Plain).await?;
    populate(&switch, work, routes).await?;
    resources.push(route("added", "app:bench/new", "app:bench/newer"));
    let edited = manifests::file(&resources, &switch.key);

    let (mut sender, mut receiver) =
        (switch.sender(SOURCE).await?, switch.receiver(DESTINATION, work).await?);
    let pause = async {
        sleep(site.seconds(0.5)).await;
        Ok(())
    };
    let ((), quiet) = probe(&mut sender, &mut receiver, pause).await?;
    let mut sample =
        Sample::from([(ROUTES, routes.into()), (LETTERS, work.count.into()), (QUIET, quiet.max)]);
    for (tool, duration, stall) in TOOLS {
        let using = seconds(use_tool(tool, site, &mut switch, work.count, &edited));
        let (seconds, latency) = probe(&mut sender, &mut receiver, using).await?;
        sample.extend([(duration, seconds * 1e3), (stall, latency.max)]);
    }
    Ok(sample)
}

/// Leaves messages waiting on every other Route, one of them with a key, and makes the dead letters.
async fn populate(switch: &Switch, work: Work, routes: u32) -> Result<()> {
    let client = Client::connect(switch.options.clone()).await?;
    for index in 0..routes {
        let sender = switch.sender(&other_source(index)).await?;
        Run::new(Work { count: work.count / routes, ..work })?.fill(sender).await?;
        if index == routes / 2 {
            let message = Message { key: TRACED.into(), ..Message::new("found") };
            client.publish(&other_source(index).parse()?, message).await?.await?;
        }
    }
    Run::new(work)?.fill(switch.sender(DOOMED).await?).await?;
    let (flow, lease) = (Flow::Prefetch(Credit { messages: 1000, bytes: 1 << 20 }), Duration::from_secs(60));
    let (mut subscription, mut refused) = (client.subscribe(REFUSER.parse()?, lease, flow).await?, 0);
    while refused < work.count as usize {
        let batch = timeout(lease, subscription.next()).await??;
        refused += batch.deliveries.len();
        batch.reject("no such account");
    }
    Ok(client.close().await?)
}

/// Fails unless the tool did its whole job.
async fn use_tool(tool: Tool, site: &Site, switch: &mut Switch, letters: u32, edited: &str) -> Result<()> {
    let (program, data, file) = (site.programs.turnout()?, site.path(DATA), site.path(MANIFESTS));
    let admin = async |words: &[&str]| {
        output(&program, &[words, &["--data-dir", &data.to_string_lossy()]].concat()).await
    };
    let (answer, expected, times) = match tool {
        Tool::ListPage => (admin(&["dlq", "list"]).await?, REFUSER, 1),
        Tool::ListAll => (admin(&["dlq", "list", "--limit", &letters.to_string()]).await?, REFUSER, letters),
        Tool::Trace => (admin(&["trace", TRACED]).await?, "pending", 1),
        Tool::Explain => (admin(&["explain", "--from", &other_source(0)]).await?, "other-0", 1),
        Tool::Metrics => {
            (String::from_utf8(http::get(switch.status, "/metrics").await?.into())?, "other-0", 1)
        }
        // These two say by their exit status that they did not.
        Tool::Check => return output(&program, &["check", "-f", &file.to_string_lossy()]).await.map(drop),
        Tool::Replay => return admin(&["dlq", "replay", "--route", "doomed"]).await.map(drop),
        Tool::Reload => {
            site.write(MANIFESTS, edited)?;
            return switch.server.logged("config applied", 2).await;
        }
    };
    // Not on this thread, where reading a long answer would delay the probe.
    let found = tokio::task::spawn_blocking(move || answer.matches(expected).count()).await?;
    ensure!(found >= times as usize, "a tool's answer holds {expected:?} {found} times, not {times}");
    Ok(())
}
