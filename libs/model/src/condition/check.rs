//! Checks the names, types, depth and worst-case cost of an expression, and numbers its inputs.
//!
//! Types matter for safety: unchecked, `size != "0"` is simply true, and would widen a Route.

use std::{fmt, mem};

use cel::{
    IdedExpr,
    common::ast::{CallExpr, ComprehensionExpr, EntryExpr, Expr, LiteralValue, operators as op},
};
use turnout_wire::{Message, Priority};

use super::{
    MAX_DEPTH,
    inputs::{Input, MATCHES, Pattern, VARIABLES, Variable},
};

/// In steps. Each node is one for every time that it can run.
const MAX_COST: u64 = 20_000;
const PATTERN_COST: u64 = 200;
/// Of building `headers` or `attachments` whole.
const COLLECTION_COST: u64 = 64;
const FUNCTIONS: &str = "size, contains, startsWith, endsWith, matches, int, double, string, has, all, \
                         exists, exists_one, filter and map";

/// What a list or map can hold. Collections do not nest, so no value can outgrow the cost of building it.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Item {
    Bool,
    Int,
    Double,
    Text,
    Attachment,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Type {
    One(Item),
    /// The items, unless there are none, and the most that there can be.
    List(Option<Item>, u64),
    /// From text to these items.
    Map(Item, u64),
}

const BOOL: Type = Type::One(Item::Bool);
const INT: Type = Type::One(Item::Int);
const DOUBLE: Type = Type::One(Item::Double);
const TEXT: Type = Type::One(Item::Text);

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            BOOL => f.write_str("bool"),
            INT => f.write_str("int"),
            DOUBLE => f.write_str("double"),
            TEXT => f.write_str("string"),
            Type::One(_) => f.write_str("attachment"),
            Type::List(None, _) => f.write_str("list"),
            Type::List(Some(item), _) => write!(f, "list of {}", Type::One(item)),
            Type::Map(item, _) => write!(f, "map of {}", Type::One(item)),
        }
    }
}

pub(super) fn check(expression: &mut IdedExpr) -> Result<Vec<Input>, String> {
    let mut checker = Checker { inputs: Vec::new(), locals: Vec::new(), depth: 0, repeats: 1, cost: 0 };
    match checker.visit(expression)? {
        BOOL => Ok(checker.inputs),
        other => Err(format!("it gives {other}, and must give true or false")),
    }
}

struct Checker {
    inputs: Vec<Input>,
    /// The variables of the enclosing comprehensions, innermost last.
    locals: Vec<(String, Type)>,
    depth: u16,
    /// How often the present node can run.
    repeats: u64,
    cost: u64,
}

impl Checker {
    fn visit(&mut self, node: &mut IdedExpr) -> Result<Type, String> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(format!("it nests more than {MAX_DEPTH} deep"));
        }
        self.spend(1)?;
        let found = match self.as_input(&node.expr)? {
            Some((input, found)) => {
                node.expr = self.number(input);
                found
            }
            None => self.visit_parts(&mut node.expr)?,
        };
        self.depth -= 1;
        Ok(found)
    }

    fn spend(&mut self, steps: u64) -> Result<(), String> {
        self.cost = self.cost.saturating_add(steps.saturating_mul(self.repeats));
        if self.cost > MAX_COST {
            return Err(format!("it could take over {MAX_COST} steps: use fewer nested loops and patterns"));
        }
        Ok(())
    }

    fn number(&mut self, input: Input) -> Expr {
        self.inputs.push(input);
        Expr::Ident(Input::identifier(self.inputs.len() - 1))
    }

    fn local(&self, name: &str) -> Option<Type> {
        self.locals.iter().rev().find(|(local, _)| local == name).map(|(_, found)| *found)
    }

    fn global<'e>(&self, expr: &'e Expr) -> Option<&'e str> {
        match expr {
            Expr::Ident(name) if self.local(name).is_none() => Some(name),
            _ => None,
        }
    }

    /// Recognises a variable, or a header that is named in the expression.
    fn as_input(&mut self, expr: &Expr) -> Result<Option<(Input, Type)>, String> {
        let is_headers = |node: &IdedExpr| self.global(&node.expr) == Some("headers");
        let header = |name: &str| Some((Input::Header(name.to_owned()), TEXT));
        let has_header = |name: &str| Some((Input::HasHeader(name.to_owned()), BOOL));
        let name = match expr {
            Expr::Select(select) if is_headers(&select.operand) => {
                return Ok(if select.test { has_header(&select.field) } else { header(&select.field) });
            }
            Expr::Call(call) => {
                return Ok(match (call.func_name.as_str(), call.args.as_slice()) {
                    (op::INDEX, [map, key]) if is_headers(map) => literal_text(key).and_then(header),
                    (op::IN, [key, map]) if is_headers(map) => literal_text(key).and_then(has_header),
                    _ => None,
                });
            }
            Expr::Select(select) if !select.test => {
                self.global(&select.operand.expr).map(|root| format!("{root}.{}", select.field))
            }
            _ => self.global(expr).map(str::to_owned),
        };
        let Some(name) = name else { return Ok(None) };
        let Some(&(_, variable)) = VARIABLES.iter().find(|(known, _)| *known == name) else {
            let known: Vec<_> = VARIABLES.iter().map(|(name, _)| *name).collect();
            return Err(format!(
                "{name} is not a variable; text needs quotes, and there are {}",
                known.join(", ")
            ));
        };
        let found = match variable {
            Variable::Text(_) | Variable::Alias => TEXT,
            Variable::Int(_) => INT,
            Variable::Bool(_) => BOOL,
            Variable::Headers => Type::Map(Item::Text, Message::MAX_HEADERS as u64),
            Variable::Attachments => Type::List(Some(Item::Attachment), Message::MAX_ATTACHMENTS as u64),
        };
        if !matches!(found, Type::One(_)) {
            self.spend(COLLECTION_COST)?;
        }
        Ok(Some((Input::Variable(variable), found)))
    }

    fn visit_parts(&mut self, expr: &mut Expr) -> Result<Type, String> {
        let unsupported = || "its values can be bool, int, double, string, list and map".to_owned();
        match expr {
            Expr::Literal(LiteralValue::Boolean(_)) => Ok(BOOL),
            Expr::Literal(LiteralValue::Int(_)) => Ok(INT),
            Expr::Literal(LiteralValue::Double(_)) => Ok(DOUBLE),
            Expr::Literal(LiteralValue::String(_)) => Ok(TEXT),
            Expr::Ident(name) => self.local(name).ok_or_else(unsupported),
            Expr::List(list) => {
                let length = list.elements.len() as u64;
                Ok(Type::List(self.items(list.elements.iter_mut())?, length))
            }
            Expr::Map(map) => {
                let (keys, values): (Vec<_>, Vec<_>) = (map.entries.iter_mut())
                    .filter_map(|entry| match &mut entry.expr {
                        EntryExpr::MapEntry(entry) => Some((&mut entry.key, &mut entry.value)),
                        EntryExpr::StructField(_) => None,
                    })
                    .unzip();
                let length = keys.len() as u64;
                match (self.items(keys)?, self.items(values)?) {
                    (Some(Item::Text), Some(item)) => Ok(Type::Map(item, length)),
                    _ => Err("a map needs strings as its keys".to_owned()),
                }
            }
            Expr::Select(select) => match (self.visit(&mut select.operand)?, select.field.as_str()) {
                (Type::Map(..), _) if select.test => Ok(BOOL),
                (found, _) if select.test => Err(format!("has() tests a map such as headers, not {found}")),
                (Type::Map(item, _), _) => Ok(Type::One(item)),
                (Type::One(Item::Attachment), "filename" | "mime") => Ok(TEXT),
                (Type::One(Item::Attachment), "size") => Ok(INT),
                (found, field) => Err(format!("{found} has no field {field}")),
            },
            Expr::Call(call) => self.call(call),
            Expr::Comprehension(comprehension) => self.comprehension(comprehension),
            _ => Err(unsupported()),
        }
    }

    fn items<'e>(
        &mut self,
        nodes: impl IntoIterator<Item = &'e mut IdedExpr>,
    ) -> Result<Option<Item>, String> {
        let mut common = None;
        for node in nodes {
            match self.visit(node)? {
                Type::One(item) if common.is_none_or(|common| common == item) => common = Some(item),
                _ => return Err("a list or map holds values of one type, and no lists or maps".to_owned()),
            }
        }
        Ok(common)
    }

    fn call(&mut self, call: &mut CallExpr) -> Result<Type, String> {
        self.check_priority_names(call)?;
        let is_method = call.target.is_some();
        let operands = call.target.as_deref_mut().into_iter().chain(&mut call.args);
        let types = operands.map(|operand| self.visit(operand)).collect::<Result<Vec<_>, _>>()?;
        let in_loop = !self.locals.is_empty();
        let extends_result = matches!(call.args.first(), Some(IdedExpr { expr: Expr::Ident(name), .. })
            if name.starts_with('@'));

        Ok(match (call.func_name.as_str(), types.as_slice()) {
            (op::LOGICAL_AND | op::LOGICAL_OR, [BOOL, BOOL]) => BOOL,
            (op::LOGICAL_NOT | op::NOT_STRICTLY_FALSE, [BOOL]) => BOOL,
            (op::EQUALS | op::NOT_EQUALS, [a, b]) if are_numbers(*a, *b) || either(*a, *b).is_some() => BOOL,
            (op::LESS | op::LESS_EQUALS | op::GREATER | op::GREATER_EQUALS, [a, b])
                if are_numbers(*a, *b) || (*a, *b) == (TEXT, TEXT) =>
            {
                BOOL
            }
            (op::CONDITIONAL, [BOOL, a, b]) => {
                either(*a, *b).ok_or_else(|| format!("the two sides of ?: are {a} and {b}"))?
            }
            (op::ADD | op::SUBSTRACT | op::MULTIPLY | op::DIVIDE | op::MODULO, [INT, INT]) => INT,
            (op::ADD | op::SUBSTRACT | op::MULTIPLY | op::DIVIDE, [DOUBLE, DOUBLE]) => DOUBLE,
            (op::NEGATE, [number @ (INT | DOUBLE)]) => *number,
            // Each of a chain of loops could double the text.
            (op::ADD, [TEXT, TEXT]) if in_loop => return Err("strings cannot be joined in a loop".to_owned()),
            (op::ADD, [TEXT, TEXT]) => TEXT,
            (op::ADD, [Type::List(..), added @ Type::List(..)]) if extends_result => *added,
            (op::IN, [Type::One(item), Type::List(items, length)]) if items.is_none_or(|of| of == *item) => {
                self.spend(*length)?;
                BOOL
            }
            (op::IN, [TEXT, Type::Map(..)]) => BOOL,
            (op::INDEX, [Type::List(Some(item), _), INT] | [Type::Map(item, _), TEXT]) => Type::One(*item),
            ("size", [TEXT | Type::List(..) | Type::Map(..)]) => INT,
            ("contains" | "startsWith" | "endsWith", [TEXT, TEXT]) if is_method => BOOL,
            ("int", [INT | DOUBLE | TEXT]) if !is_method => INT,
            ("double", [INT | DOUBLE | TEXT]) if !is_method => DOUBLE,
            ("string", [BOOL | INT | DOUBLE | TEXT]) if !is_method => TEXT,
            ("matches", [TEXT, TEXT]) => self.compile_pattern(call)?,
            (name, types) => {
                let types = types.iter().map(Type::to_string).collect::<Vec<_>>().join(" and ");
                return Err(if name.starts_with(char::is_alphabetic) {
                    format!("there is no function {name}() of {types}; the functions are {FUNCTIONS}")
                } else {
                    format!("{} does not apply to {types}", name.replace(['_', '@'], ""))
                });
            }
        })
    }

    /// A misspelt priority would make a comparison always false, or always true.
    fn check_priority_names(&self, call: &CallExpr) -> Result<(), String> {
        let [a, b] = call.args.as_slice() else { return Ok(()) };
        let is_priority = |node: &IdedExpr| self.global(&node.expr) == Some("priority");
        let other = match (is_priority(a), is_priority(b)) {
            (true, _) => b,
            (_, true) => a,
            _ => return Ok(()),
        };
        let names = match (call.func_name.as_str(), &other.expr) {
            (op::IN, Expr::List(list)) => list.elements.as_slice(),
            (op::EQUALS | op::NOT_EQUALS, _) => std::slice::from_ref(other),
            (op::LESS | op::LESS_EQUALS | op::GREATER | op::GREATER_EQUALS, _) => {
                return Err(r#"priority is a name: write priority in ["emergency", "high"]"#.to_owned());
            }
            _ => &[],
        };
        names.iter().filter_map(literal_text).try_for_each(|name| name.parse::<Priority>().map(drop))
    }

    fn compile_pattern(&mut self, call: &mut CallExpr) -> Result<Type, String> {
        self.spend(PATTERN_COST)?;
        let mut operands: Vec<_> = call.target.take().map(|text| *text).into_iter().collect();
        operands.append(&mut call.args);
        if let Some(operand) = operands.last_mut() {
            let pattern = literal_text(operand).ok_or("the pattern of matches() must be written out")?;
            operand.expr = self.number(Input::Pattern(Pattern::compile(pattern)?));
        }
        *call = CallExpr { func_name: MATCHES.to_owned(), target: None, args: operands };
        Ok(BOOL)
    }

    fn comprehension(&mut self, comprehension: &mut ComprehensionExpr) -> Result<Type, String> {
        let (item, length) = match self.visit(&mut comprehension.iter_range)? {
            Type::List(Some(item), length) => (item, length),
            Type::Map(_, length) => (Item::Text, length),
            other => return Err(format!("a loop needs a list or map with something in it, not {other}")),
        };
        let start = self.visit(&mut comprehension.accu_init)?;
        self.locals.push((comprehension.accu_var.clone(), start));
        self.locals.push((comprehension.iter_var.clone(), Type::One(item)));
        let repeats = self.repeats.saturating_mul(length);
        let outer_repeats = mem::replace(&mut self.repeats, repeats);
        self.visit(&mut comprehension.loop_cond)?;
        let step = self.visit(&mut comprehension.loop_step)?;
        self.repeats = outer_repeats;
        let result = self.visit(&mut comprehension.result)?;
        self.locals.truncate(self.locals.len() - 2);
        Ok(match step {
            Type::List(items, _) => Type::List(items, length),
            _ => result,
        })
    }
}

fn literal_text(node: &IdedExpr) -> Option<&str> {
    match &node.expr {
        Expr::Literal(LiteralValue::String(text)) => Some(text.inner()),
        _ => None,
    }
}

fn are_numbers(a: Type, b: Type) -> bool {
    matches!((a, b), (INT | DOUBLE, INT | DOUBLE))
}

/// The type of a value that is one or the other.
fn either(a: Type, b: Type) -> Option<Type> {
    match (a, b) {
        (Type::List(a, m), Type::List(b, n)) if a.zip(b).is_none_or(|(a, b)| a == b) => {
            Some(Type::List(a.or(b), m.max(n)))
        }
        (Type::Map(a, m), Type::Map(b, n)) if a == b => Some(Type::Map(a, m.max(n))),
        _ => (a == b).then_some(a),
    }
}
