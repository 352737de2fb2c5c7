//! Answering the engine's commands, with the switch in place of a store.

use std::sync::Arc;

use foldhash::HashMap;
use tokio::sync::mpsc;

use super::{
    feed::{self, Order},
    leases::Leases,
    outbox::Door,
    publish::Publishers,
    upstream::Upstream,
};
use crate::{engine::Command, switch::Switch};

pub async fn answer(
    mut commands: mpsc::UnboundedReceiver<Command>,
    front: Switch,
    upstream: Arc<Upstream>,
    mut outbox: Option<Door>,
) {
    let (mut publishers, leases) = (Publishers::new(upstream.clone()), Leases::start());
    let mut feeds = HashMap::default();
    while let Some(command) = commands.recv().await {
        match command {
            Command::Configure(config, done) => {
                if let Some(outbox) = &mut outbox {
                    outbox.set_max_message(config.settings.max_message).await;
                }
                done.send(()).ok();
            }
            Command::Publish(publish, done) => match &mut outbox {
                Some(outbox) => outbox.publish(publish, done).await,
                None => publishers.publish(publish, done),
            },
            Command::Subscribe(id, subscribe, sink) => {
                let (orders, taken) = mpsc::unbounded_channel();
                feeds.insert(id, orders);
                let shared = feed::Shared {
                    upstream: upstream.clone(),
                    leases: leases.clone(),
                    stopping: front.stopping.clone(),
                };
                tokio::spawn(feed::run(shared, id, subscribe, sink, taken));
            }
            Command::Grant(id, credit) => drop(feeds.get(&id).map(|feed| feed.send(Order::Grant(credit)))),
            Command::Finish(id) => drop(feeds.remove(&id).map(|feed| feed.send(Order::Finish))),
            Command::Unsubscribe(id) => {
                feeds.remove(&id);
                leases.release(id);
            }
            Command::Settle { receipts, settlement, done, .. } => leases.settle(&receipts, &settlement, done),
            // There is no store to ask or to move, and no listener here that would.
            Command::Admin(_) | Command::Dismiss | Command::Watch(_) | Command::Share(..) => {}
        }
    }
}
