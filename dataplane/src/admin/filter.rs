//! Which deliveries a request or a command is about. The query keys and the flags are one type.

use std::str::FromStr;

use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize, de};
use turnout_wire::{Address, Code};
use utoipa::IntoParams;

use crate::engine::{self, State};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, IntoParams, clap::Args)]
#[into_params(parameter_in = Query)]
#[command(next_help_heading = "Filters")]
pub struct Filter {
    /// Only those of this Route
    #[arg(long, value_name = "NAME")]
    pub route: Option<String>,
    /// Only those for this destination
    #[arg(long, value_name = "ADDRESS")]
    pub destination: Option<Address>,
    /// Only those in this state: pending, attempting, delivered, expired or dead_letter
    #[arg(long)]
    pub state: Option<State>,
    /// Only those that ended for this reason, such as RETRY_EXHAUSTED
    #[arg(long, value_name = "CODE")]
    pub reason: Option<Code>,
    /// Only those last changed at least this long ago (2h), or by this time (2027-01-31T08:00Z)
    #[arg(long, value_name = "AGE")]
    #[param(value_type = Option<String>)]
    pub older_than: Option<Moment>,
    /// Only those last changed at most this long ago, or since this time
    #[arg(long, value_name = "AGE")]
    #[param(value_type = Option<String>)]
    pub newer_than: Option<Moment>,
}

impl Filter {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl From<Filter> for engine::Filter {
    fn from(Filter { route, destination, state, reason, older_than, newer_than }: Filter) -> Self {
        let [updated_before, updated_after] =
            [older_than, newer_than].map(|moment| moment.map(|moment| moment.0.as_millisecond()));
        Self { state, route: route.map(Into::into), destination, reason, updated_before, updated_after }
    }
}

/// An age becomes a time as it is read, so it means the same on every page and after a confirmation.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Moment(Timestamp);

impl FromStr for Moment {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let ago = |age| Timestamp::now().checked_sub(age).unwrap_or(Timestamp::MIN);
        let moment = humantime::parse_duration(text).map(ago).or_else(|_| text.parse());
        moment.map(Self).map_err(|_| {
            format!("{text:?} is neither an age, such as 2h or 7d, nor a time, such as 2027-01-31T08:00Z")
        })
    }
}

impl<'de> Deserialize<'de> for Moment {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}
