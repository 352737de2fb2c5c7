//! Reading request bodies within the limits on size, memory and time.

use std::{fmt, marker::PhantomData, time::Duration};

use axum::body::{Body, Bytes, HttpBody};
use futures_util::StreamExt;
use serde::{
    Deserialize, Deserializer,
    de::{self, DeserializeOwned, SeqAccess},
};
use tokio::time::{Instant, timeout_at};
use turnout_wire::{Code, Fault};

use super::error::bad_request;
use crate::{
    memory::{Reservation, SMALL_BYTES, time_to_send},
    switch::Switch,
};

/// Others may be waiting for the memory that a body has reserved.
const LONGEST_SILENCE: Duration = Duration::from_secs(30);

pub async fn read(switch: &Switch, body: Body, limit: usize) -> Result<(Bytes, Reservation), Fault> {
    let too_large =
        || Fault::new(Code::PayloadTooLarge, format!("the body is over the limit of {limit} bytes"));
    let declared = body.size_hint().exact().map(|length| usize::try_from(length).unwrap_or(usize::MAX));
    if declared.is_some_and(|length| length > limit) {
        return Err(too_large());
    }
    // A body of unknown length is taken for a small one until it proves otherwise.
    let mut reserved = declared.unwrap_or(SMALL_BYTES);
    let mut reservation = switch.memory.reserve(reserved).await;
    let mut deadline = Instant::now() + time_to_send(reserved);
    let (mut chunks, mut content) = (body.into_data_stream(), Vec::with_capacity(declared.unwrap_or(0)));
    while let Some(chunk) = timeout_at(deadline.min(Instant::now() + LONGEST_SILENCE), chunks.next())
        .await
        .map_err(|_| bad_request("the body came too slowly"))?
    {
        let chunk = chunk.map_err(|error| bad_request(format!("cannot read the body: {error}")))?;
        if content.len() + chunk.len() > limit {
            return Err(too_large());
        }
        if content.len() + chunk.len() > reserved {
            reserved = limit;
            reservation = switch.memory.reserve(reserved).await;
            deadline = Instant::now() + time_to_send(reserved);
        }
        content.extend_from_slice(&chunk);
    }
    Ok((content.into(), reservation))
}

/// Whatever its `Content-Type`, since `curl -d` does not say JSON.
pub async fn read_json<T: DeserializeOwned>(
    switch: &Switch,
    body: Body,
    limit: usize,
) -> Result<(T, Reservation), Fault> {
    let (content, reservation) = read(switch, body, limit).await?;
    switch.memory.room_to_decode().await;
    let parsed = serde_json::from_slice(content.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&content));
    Ok((
        parsed.map_err(|error| bad_request(format!("the body is not the expected JSON: {error}")))?,
        reservation,
    ))
}

/// Deserializes a list, and gives up as soon as it is longer than `LIMIT`.
pub fn at_most<'de, const LIMIT: usize, D: Deserializer<'de>, T: Deserialize<'de>>(
    list: D,
) -> Result<Vec<T>, D::Error> {
    struct Visitor<T>(usize, PhantomData<T>);

    impl<'de, T: Deserialize<'de>> de::Visitor<'de> for Visitor<T> {
        type Value = Vec<T>;

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("a list")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Vec<T>, A::Error> {
            let mut items = Vec::new();
            while let Some(item) = list.next_element()? {
                if items.len() == self.0 {
                    return Err(de::Error::custom(format!("the list is over the limit of {} items", self.0)));
                }
                items.push(item);
            }
            Ok(items)
        }
    }

    list.deserialize_seq(Visitor(LIMIT, PhantomData))
}
