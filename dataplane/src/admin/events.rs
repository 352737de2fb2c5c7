//! The live feed, as server-sent events.

use axum::{
    extract::State,
    response::{IntoResponse, Sse, sse},
};
use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::sync::broadcast::{Receiver, error::RecvError};
use utoipa::{IntoParams, ToSchema};

use super::Params;
use crate::{engine::Event, switch::Switch};

#[derive(Clone, Serialize, Deserialize, IntoParams, clap::Args)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Interest {
    /// Only the messages and deliveries of this Route
    #[arg(long, value_name = "NAME")]
    pub route: Option<String>,
}

impl Interest {
    fn covers(&self, event: &Event) -> bool {
        self.route.as_deref().is_none_or(|wanted| match event {
            Event::Ingress { routes, .. } => routes.iter().any(|route| route == wanted),
            Event::Delivery { route, .. } => route == wanted,
            _ => false,
        })
    }
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum EventData {
    Event(Event),
    /// The reader fell behind, and this many events, of any Route, are lost to it.
    Missed {
        count: u64,
        ts: Timestamp,
    },
}

async fn next(feed: &mut Receiver<Event>, interest: &Interest) -> Option<(&'static str, EventData)> {
    loop {
        match feed.recv().await {
            Ok(event) if interest.covers(&event) => return Some((event.name(), EventData::Event(event))),
            Ok(_) => {}
            Err(RecvError::Lagged(count)) => {
                return Some(("missed", EventData::Missed { count, ts: Timestamp::now() }));
            }
            Err(RecvError::Closed) => return None,
        }
    }
}

/// Follow what the switch does
///
/// The events are `ingress`, `discard`, `delivery`, `plugin`, `config_applied` and `missed`. They hold no
/// bodies, and there is no replay. The stream ends when the switch stops.
#[utoipa::path(
    get,
    path = "/v1/events",
    params(Interest),
    responses(
        (status = 200, body = EventData, content_type = "text/event-stream", description = "Each event's data")
    )
)]
pub(super) async fn events(
    State(switch): State<Switch>,
    Params(interest): Params<Interest>,
) -> impl IntoResponse {
    let events = stream::unfold((switch.engine.events(), interest), async |(mut feed, interest)| {
        let (name, data) = next(&mut feed, &interest).await?;
        Some((sse::Event::default().event(name).json_data(data), (feed, interest)))
    });
    Sse::new(events.take_until(switch.stopping.clone().cancelled_owned())).keep_alive(sse::KeepAlive::new())
}
