//! `turnout events`.

use std::pin::pin;

use anyhow::Result;
use futures_util::TryStreamExt;
use jiff::Timestamp;
use reqwest::Method;
use serde_json::{Map, Value};

use super::Common;
use crate::{
    admin::{events::Interest, filter::Filter},
    cli::output,
};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    interest: Interest,
}

impl Options {
    pub async fn run(self) -> Result<()> {
        let filter = Filter { route: self.interest.route.clone(), ..Filter::default() };
        let client = self.common.connect_for(&filter).await?;
        let mut events = pin!(client.events(Method::GET, &["events"], &self.interest).await?);
        output::remark("Following events; Ctrl-C stops.");
        while let Some((name, data)) = events.try_next().await? {
            let mut data: Map<String, Value> = serde_json::from_str(&data)?;
            if self.common.json {
                data.insert("event".to_owned(), name.into());
                output::print_json_line(&data)?;
            } else {
                output::print(output::escape(describe(&name, &data.into()).trim_end()))?;
            }
        }
        output::remark("The switch has stopped.");
        Ok(())
    }
}

fn describe(name: &str, data: &Value) -> String {
    let text = |key: &str| data[key].as_str().unwrap_or_default();
    let (what, details) = match name {
        "ingress" => {
            let mut routes: Vec<_> =
                data["routes"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
            routes.dedup();
            ("accepted", format!("{}  {} from {}", text("id"), routes.join(", "), text("source")))
        }
        "delivery" => {
            (text("state"), format!("{}  {} to {}", text("id"), text("route"), text("destination")))
        }
        "discard" => ("discarded", format!("{} from {}  {}", text("reason"), text("source"), text("detail"))),
        "plugin" => (name, format!("{} is {}", text("name"), if data["up"] == true { "up" } else { "down" })),
        "config_applied" => ("config", "a new one is in force".to_owned()),
        "missed" => ("MISSED", format!("{} events, since this reader fell behind", data["count"])),
        _ => (name, data.to_string()),
    };
    let time = text("ts").parse::<Timestamp>().map(|time| time.strftime("%T%.3fZ").to_string());
    format!("{}  {what:<11}  {details}", time.unwrap_or_default())
}
