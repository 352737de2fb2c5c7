//! Where a switch may connect: the Services that Routes name, its transports' far ends, and NATS.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use serde_json::{Value, json};
use turnout_model::{Dialling, EgressSpec, FarEnd, RouteSpec, SERVICE, ServiceAddress, is_label};

use super::network::peers;
use crate::kubernetes::{Kind, ObjectId};

/// The Services that were looked up and exist.
pub type Services = BTreeMap<ObjectId, Arc<Value>>;

/// Peers and ports, where no ports means any.
struct Reach {
    to: Vec<Value>,
    ports: Option<Vec<Value>>,
}

impl Reach {
    /// To Kubernetes an empty list allows everything, so then there is no rule.
    fn rule(self) -> Option<Value> {
        match self.ports {
            _ if self.to.is_empty() => None,
            None => Some(json!({"to": self.to})),
            Some(ports) => (!ports.is_empty()).then(|| json!({"to": self.to, "ports": ports})),
        }
    }
}

/// The Services and ports of a Route's `service:NAME:PORT/PATH` destinations.
pub fn route_services(namespace: &str, route: &RouteSpec) -> Vec<(String, ObjectId, u16)> {
    let services = route.destinations.iter().filter(|address| address.protocol() == SERVICE);
    let named = services.filter_map(|address| {
        let service = ServiceAddress::parse(address).ok()?;
        Some((address.0.to_string(), Kind::Service.id(namespace, service.name), service.port))
    });
    named.collect()
}

/// The rule that lets a Route reach a Service, or why its deliveries must wait.
pub fn service_rule(id: &ObjectId, port: u16, services: &Services) -> Result<Option<Value>, String> {
    pods_behind(id, port, services).map(Reach::rule)
}

/// The Service that the host may stand for, and whether it can stand for nothing else.
pub fn service_at(end: &FarEnd, namespace: &str, cluster_domain: &str) -> Option<(ObjectId, bool)> {
    let host = end.host.trim_matches('.').to_lowercase();
    let qualified =
        host.strip_suffix(&format!(".svc.{cluster_domain}")).or_else(|| host.strip_suffix(".svc"));
    let labels: Vec<_> = qualified.unwrap_or(&host).split('.').collect();
    let (name, namespace, certain) = match (labels.as_slice(), qualified.is_some()) {
        ([name], false) => (name, namespace, true),
        ([name, namespace], certain) | ([_, name, namespace], certain @ true) => (name, *namespace, certain),
        _ => return None,
    };
    (is_label(name) && is_label(namespace)).then(|| (Kind::Service.id(namespace, name), certain))
}

fn reach(end: &FarEnd, namespace: &str, cluster_domain: &str, services: &Services) -> Reach {
    let ports = Some(vec![tcp(json!(end.port))]);
    if let Ok(address) = end.host.trim_matches('.').parse::<IpAddr>() {
        let (link_local, bits) = match address.to_canonical() {
            IpAddr::V4(address) => (address.is_link_local(), 32),
            IpAddr::V6(address) => (address.is_unicast_link_local(), 128),
        };
        let block = json!({"ipBlock": {"cidr": format!("{}/{bits}", address.to_canonical())}});
        return Reach { to: if link_local { Vec::new() } else { vec![block] }, ports };
    }
    let Some((id, certain)) = service_at(end, namespace, cluster_domain) else {
        return Reach { to: anywhere(), ports };
    };
    pods_behind(&id, end.port, services).unwrap_or_else(|_| {
        // A Service that is missing, or in a namespace that the operator may not read, is at least there.
        let unseen = certain && !services.contains_key(&id);
        let to = if unseen { vec![json!({"namespaceSelector": named(&id.namespace)})] } else { anywhere() };
        Reach { to, ports }
    })
}

/// The rules that let one transport, or the store, reach its far ends.
pub fn dialling_rules(
    Dialling { far_ends, egress }: Dialling,
    namespace: &str,
    cluster_domain: &str,
    services: &Services,
) -> Vec<Value> {
    let defaults = match far_ends {
        Some(ends) => ends.iter().map(|end| reach(end, namespace, cluster_domain, services)).collect(),
        // Some network plugins match pods only by selector, never by address block.
        None => {
            vec![Reach { to: [anywhere(), vec![json!({"namespaceSelector": {}})]].concat(), ports: None }]
        }
    };
    rules(defaults, egress.cloned().unwrap_or_default())
}

fn rules(defaults: Vec<Reach>, own: EgressSpec) -> Vec<Value> {
    let own_ports = own.ports.map(|mut ports| {
        // As the API server would, or the live object would look changed.
        for port in &mut ports {
            port.protocol.get_or_insert_with(|| "TCP".to_owned());
        }
        ports.iter().map(|port| json!(port)).collect()
    });
    let overridden = defaults.into_iter().map(|default| Reach {
        to: own.peers.as_deref().map_or(default.to, peers),
        ports: own_ports.clone().or(default.ports),
    });
    overridden.filter_map(Reach::rule).collect()
}

/// A NetworkPolicy sees a connection after the Service has rewritten it: to a pod, on the target port.
fn pods_behind(id: &ObjectId, port: u16, services: &Services) -> Result<Reach, String> {
    let name = &id.name;
    let spec = &services
        .get(id)
        .ok_or_else(|| format!("there is no Service {name} in this namespace: create it"))?["spec"];
    if spec["type"] == "ExternalName" || spec["selector"].as_object().is_none_or(|labels| labels.is_empty()) {
        return Err(format!(
            "the Service {name} is an ExternalName or has no selector, so it may lead out of the namespace: \
             declare the target in an http transport"
        ));
    }
    let target = if spec["clusterIP"] == "None" {
        json!(port)
    } else {
        let mut ports = spec["ports"].as_array().into_iter().flatten();
        let exposed = ports.find(|exposed| exposed["port"] == port && exposed["protocol"] == "TCP");
        exposed.ok_or_else(|| format!("the Service {name} has no TCP port {port}: name one of its ports"))?["targetPort"].clone()
    };
    let pods =
        json!({"namespaceSelector": named(&id.namespace), "podSelector": {"matchLabels": spec["selector"]}});
    Ok(Reach { to: vec![pods], ports: Some(vec![tcp(target)]) })
}

/// Every address but the link-local ones, where clouds serve their credentials, and EC2's IPv6 one.
fn anywhere() -> Vec<Value> {
    vec![
        json!({"ipBlock": {"cidr": "0.0.0.0/0", "except": ["169.254.0.0/16"]}}),
        json!({"ipBlock": {"cidr": "::/0", "except": ["fe80::/10", "fd00:ec2::/32"]}}),
    ]
}

fn named(namespace: &str) -> Value {
    json!({"matchLabels": {"kubernetes.io/metadata.name": namespace}})
}

fn tcp(port: Value) -> Value {
    json!({"port": port, "protocol": "TCP"})
}

#[cfg(test)]
mod tests {
    use super::*;

    fn services() -> Services {
        let port = json!([{"port": 80, "protocol": "TCP", "targetPort": "web"}]);
        [
            ("shop", "audit", json!({"selector": {"app": "audit"}, "ports": port})),
            ("shop", "headless", json!({"selector": {"app": "audit"}, "clusterIP": "None", "ports": port})),
            ("shop", "outside", json!({"type": "ExternalName", "selector": {"app": "audit"}, "ports": port})),
            ("shop", "manual", json!({"ports": port})),
            ("infra", "broker", json!({"selector": {"app": "broker"}, "ports": port})),
        ]
        .map(|(namespace, name, spec)| (Kind::Service.id(namespace, name), Arc::new(json!({"spec": spec}))))
        .into()
    }

    fn rules_of(switch: Value) -> Vec<Value> {
        let switch: turnout_model::SwitchSpec = serde_json::from_value(switch).unwrap();
        let rules = |dialling| dialling_rules(dialling, "shop", "cluster.local", &services());
        switch.connections().flat_map(rules).collect()
    }

    fn rules(transport: Value) -> Vec<Value> {
        rules_of(json!({"transports": [transport]}))
    }

    fn webhook(url: &str) -> Vec<Value> {
        rules(json!({"name": "hooks", "http": {"endpoints": {"a": {"url": url}}}}))
    }

    #[test]
    fn a_route_reaches_only_a_port_of_a_service_with_pods() {
        let rule = |name, port| service_rule(&Kind::Service.id("shop", name), port, &services());
        assert_eq!(rule("audit", 80).unwrap().unwrap()["ports"][0]["port"], "web");
        assert_eq!(rule("headless", 81).unwrap().unwrap()["ports"][0]["port"], 81);
        for (name, port, why) in [
            ("audit", 81, "no TCP port"),
            ("outside", 80, "ExternalName"),
            ("manual", 80, "no selector"),
            ("gone", 80, "no Service"),
        ] {
            assert!(rule(name, port).unwrap_err().contains(why), "{name}");
        }
    }

    #[test]
    fn nats_is_reached_at_its_pods_or_on_its_default_port() {
        let urls = ["nats://broker.infra:80", "tls://192.0.2.7."];
        let rules = rules_of(json!({"store": {"jetstream": {"urls": urls}}}));
        assert_eq!(rules[0]["to"][0]["podSelector"]["matchLabels"]["app"], "broker");
        assert_eq!(
            rules[1],
            json!({"to": [{"ipBlock": {"cidr": "192.0.2.7/32"}}], "ports": [tcp(json!(4222))]})
        );
    }

    #[test]
    fn a_broker_and_a_far_switch_are_reached_on_their_ports() {
        for (transport, port) in [
            (json!({"name": "t", "mqtt": {"url": "mqtt://example.org"}}), 1883),
            (json!({"name": "t", "mqtt": {"url": "mqtts://example.org"}}), 8883),
            (json!({"name": "t", "link": {"address": "Example.org.:8900", "secretName": "s"}}), 8900),
        ] {
            assert_eq!(rules(transport), [json!({"to": anywhere(), "ports": [tcp(json!(port))]})]);
        }
    }

    #[test]
    fn every_spelling_of_a_service_gives_its_pods() {
        for host in
            ["broker.infra", "broker.infra.svc", "Broker.infra.svc.cluster.local.", "b-0.broker.infra.svc"]
        {
            assert_eq!(
                webhook(&format!("http://{host}/"))[0]["to"][0]["podSelector"]["matchLabels"]["app"],
                "broker",
                "{host}"
            );
        }
    }

    #[test]
    fn another_host_gives_its_port_and_never_a_link_local_address() {
        assert_eq!(
            webhook("https://example.org/hook"),
            [json!({"to": anywhere(), "ports": [tcp(json!(443))]})]
        );
        assert_eq!(
            webhook("http://[2001:db8::1]:81/")[0]["to"],
            json!([{"ipBlock": {"cidr": "2001:db8::1/128"}}])
        );
        assert!(
            webhook("http://169.254.1.1/").is_empty() && webhook("http://[::ffff:169.254.1.1]/").is_empty()
        );
    }

    #[test]
    fn own_peers_and_ports_replace_the_defaults_and_an_empty_list_denies() {
        let plugin = |egress| rules(json!({"name": "radio", "plugin": {}, "egress": egress}));
        assert!(plugin(json!({}))[0].get("ports").is_none());
        assert_eq!(plugin(json!({"ports": [{"port": 4403}]}))[0]["ports"], json!([tcp(json!(4403))]));
        assert!(plugin(json!({"peers": []})).is_empty() && plugin(json!({"ports": []})).is_empty());
    }
}
