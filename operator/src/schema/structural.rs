//! From a Rust type to the kind of schema that Kubernetes calls structural.

use kube_core::schema::StructuralSchemaRewriter;
use schemars::{JsonSchema, Schema, generate::SchemaSettings, transform::RecursiveTransform};
use serde_json::{Value, json};

/// Kubernetes' own types that its documentation describes better, and at great length.
const BORROWED: [&str; 9] = [
    "affinity",
    "tolerations",
    "securityContext",
    "resources",
    "imagePullSecrets",
    "clients",
    "scrapers",
    "peers",
    "ports",
];

pub fn schema_of<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::draft07()
        .with(|settings| {
            settings.inline_subschemas = true;
            settings.meta_schema = None;
        })
        .with_transform(RecursiveTransform(tidy))
        .with_transform(StructuralSchemaRewriter);
    settings.into_generator().into_root_schema_for::<T>().to_value()
}

pub fn is_borrowed(field: &str) -> bool {
    BORROWED.contains(&field) || field == "conditions"
}

fn tidy(schema: &mut Schema) {
    let Some(fields) = schema.as_object_mut() else { return };
    // An `Option` is a field that may be left out. The API server drops a null there.
    if let Some(Value::Array(choices)) = fields.remove("anyOf") {
        let inner = choices.into_iter().find(|choice| choice["type"] != "null");
        for (key, value) in inner.as_ref().and_then(Value::as_object).into_iter().flatten() {
            fields.entry(key).or_insert_with(|| value.clone());
        }
    }
    if let Some(Value::Array(types)) = fields.get("type") {
        let only = types.iter().find(|name| *name != "null").cloned();
        fields.insert("type".to_owned(), json!(only));
    }
    if let Some(Value::Array(values)) = fields.get_mut("enum") {
        values.retain(|value| !value.is_null());
    }
    fields.retain(|key, value| match key.as_str() {
        "title" => false,
        "default" => !value.is_null(),
        "format" => value == "date-time",
        _ => true,
    });
    if let Some(Value::String(description)) = fields.get_mut("description") {
        *description = description.replace('\n', " ");
    }
    for (_, field) in fields
        .get_mut("properties")
        .and_then(Value::as_object_mut)
        .into_iter()
        .flatten()
        .filter(|(name, _)| is_borrowed(name))
    {
        let description = field["description"].take();
        strip_descriptions(field);
        if description.is_string() {
            field["description"] = description;
        }
    }
}

fn strip_descriptions(schema: &mut Value) {
    match schema {
        Value::Object(fields) => {
            fields.retain(|key, value| key != "description" || value.is_object());
            fields.values_mut().for_each(strip_descriptions);
        }
        Value::Array(items) => items.iter_mut().for_each(strip_descriptions),
        _ => {}
    }
}
