//! The topology as a diagram: a box for each address, and a rounded one for each Route.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use turnout_wire::Address;

use crate::{Config, Route};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
pub enum GraphFormat {
    #[default]
    Mermaid,
    Dot,
}

/// Users' text appears only in labels, escaped. An edge on which delivery is held is dashed.
pub fn graph(config: &Config, format: GraphFormat) -> String {
    let mut diagram = Diagram { format, nodes: Vec::new(), edges: Vec::new(), addresses: HashMap::new() };
    for route in config.routes() {
        let hub = diagram.node(&route_label(route), true);
        for source in &route.spec.sources {
            let source = diagram.address(source);
            diagram.edge(source, hub, false);
        }
        for target in config.route_targets(&route.name) {
            let destination = diagram.address(&target.destination);
            diagram.edge(hub, destination, target.hold.is_some());
        }
    }
    let lines: String =
        diagram.nodes.iter().chain(&diagram.edges).map(|line| format!("  {line}\n")).collect();
    match format {
        GraphFormat::Mermaid => format!("flowchart LR\n{lines}"),
        GraphFormat::Dot => format!("digraph turnout {{\n  rankdir=LR\n  node [shape=box]\n{lines}}}\n"),
    }
}

fn route_label(route: &Route) -> Vec<String> {
    let when =
        route.spec.when.iter().map(|when| format!("when {}", when.trim().replace(char::is_control, " ")));
    [route.name.to_string()].into_iter().chain(when).collect()
}

struct Diagram<'a> {
    format: GraphFormat,
    nodes: Vec<String>,
    edges: Vec<String>,
    addresses: HashMap<&'a Address, usize>,
}

impl<'a> Diagram<'a> {
    fn address(&mut self, address: &'a Address) -> usize {
        let id =
            self.addresses.get(address).copied().unwrap_or_else(|| self.node(&[address.to_string()], false));
        self.addresses.insert(address, id);
        id
    }

    fn node(&mut self, lines: &[String], rounded: bool) -> usize {
        let id = self.nodes.len();
        let label = |escape: fn(&str) -> String, separator| {
            lines.iter().map(|line| escape(line)).collect::<Vec<_>>().join(separator)
        };
        self.nodes.push(match (self.format, rounded) {
            (GraphFormat::Mermaid, false) => format!("n{id}[\"{}\"]", label(escape_mermaid, "<br>")),
            (GraphFormat::Mermaid, true) => format!("n{id}([\"{}\"])", label(escape_mermaid, "<br>")),
            (GraphFormat::Dot, false) => format!("n{id} [label=\"{}\"]", label(escape_dot, "\\n")),
            (GraphFormat::Dot, true) => {
                format!("n{id} [label=\"{}\", style=rounded]", label(escape_dot, "\\n"))
            }
        });
        id
    }

    fn edge(&mut self, from: usize, to: usize, dashed: bool) {
        self.edges.push(match (self.format, dashed) {
            (GraphFormat::Mermaid, false) => format!("n{from} --> n{to}"),
            (GraphFormat::Mermaid, true) => format!("n{from} -. held .-> n{to}"),
            (GraphFormat::Dot, false) => format!("n{from} -> n{to}"),
            (GraphFormat::Dot, true) => format!("n{from} -> n{to} [label=held, style=dashed]"),
        });
    }
}

/// A label may be read as HTML or Markdown, so all but plain characters become entities.
fn escape_mermaid(text: &str) -> String {
    let escape = |c: char| match c {
        _ if c.is_alphanumeric() || " :/.,-=!?+@()".contains(c) => c.to_string(),
        _ => format!("#{};", u32::from(c)),
    };
    text.chars().map(escape).collect()
}

fn escape_dot(text: &str) -> String {
    text.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;")
}
