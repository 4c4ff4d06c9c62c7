//! In the crates that users get, no files import each other in a circle.
//!
//! A name counts against the file that defines it, however it was re-exported. A `mod` line, a
//! re-export that its file does not use, and a `mod tests` count for nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use cargo_metadata::Package;
use proc_macro2::{Delimiter, Spacing, TokenStream, TokenTree};

use crate::runner::Runner;
use crate::workspace::is_shipped;

/// A path in the source, or a module's place in its crate.
type Names = Vec<String>;

/// The names that each file takes from each other file.
type Graph<'a> = BTreeMap<&'a Names, BTreeMap<&'a Names, BTreeSet<&'a str>>>;

#[derive(Default)]
struct Module {
    imports: BTreeMap<String, Names>,
    /// Paths in its code, and in its private imports.
    mentions: Vec<Names>,
}

#[derive(Default)]
struct Crate(BTreeMap<Names, Module>);

pub fn check(runner: &mut Runner) -> Result<()> {
    let is_product = |it: &&Package| is_shipped(it) || it.name == "tensorlend-python";
    for package in runner.workspace.packages().iter().filter(is_product) {
        let mut found = Crate::default();
        found.read(package.manifest_path.with_file_name("src").as_std_path(), &[])?;
        let circles = found.circles();
        runner.record((|| {
            ensure!(circles.is_empty(), "{} has circles:\n{}", package.name, circles.join("\n"));
            Ok(())
        })());
    }
    Ok(())
}

impl Crate {
    fn read(&mut self, folder: &Path, place: &[String]) -> Result<()> {
        for entry in fs::read_dir(folder)? {
            let path = entry?.path();
            let stem = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
            let is_folder_itself = ["lib", "main", "mod"].contains(&stem.as_str());
            let child = [place, &[stem]].concat();
            if path.is_dir() {
                self.read(&path, &child)?;
            } else if path.extension() == Some("rs".as_ref()) {
                let place = if is_folder_itself { place.into() } else { child };
                self.add(place, &fs::read_to_string(&path)?)?;
            }
        }
        Ok(())
    }

    fn add(&mut self, place: Names, source: &str) -> Result<()> {
        let tokens = source.parse().map_err(|cause| anyhow!("{}: {cause}", place.join("::")))?;
        self.0.entry(place).or_default().scan(tokens);
        Ok(())
    }

    /// The module that defines what `path` names in `from`, and its name there.
    fn resolve<'a>(
        &'a self,
        from: &[String],
        path: &'a [String],
    ) -> Option<(&'a Names, Option<&'a str>)> {
        let (mut at, _) = self.0.get_key_value(from)?;
        for (position, name) in path.iter().enumerate() {
            let child = self.0.get_key_value(&[&at[..], std::slice::from_ref(name)].concat());
            let import = self.0[at].imports.get(name).filter(|import| import[0] != *name);
            let is_last = position + 1 == path.len();
            at = match (name.as_str(), child, import) {
                ("self", ..) => at,
                ("crate", ..) => self.0.get_key_value(&[][..])?.0,
                ("super", ..) => self.0.get_key_value(at.split_last()?.1)?.0,
                // A lone name is a variable, even if a module has that name too.
                (_, Some((child, _)), _) if !is_last || position > 0 => child,
                (_, None, Some(import)) => match self.resolve(at, import)? {
                    (module, None) => module,
                    item => return Some(item),
                },
                _ => return (position > 0).then_some((at, Some(name))),
            };
        }
        Some((at, None))
    }

    fn graph(&self) -> Graph<'_> {
        let mut graph = Graph::new();
        for (from, module) in &self.0 {
            for path in &module.mentions {
                if let Some((to, Some(name))) = self.resolve(from, path).filter(|it| it.0 != from) {
                    graph.entry(from).or_default().entry(to).or_default().insert(name);
                }
            }
        }
        graph
    }

    /// Each import that lies on a circle.
    fn circles(&self) -> Vec<String> {
        let graph = self.graph();
        let show = |place: &Names| if place.is_empty() { "crate".into() } else { place.join("::") };
        let edges = graph.iter().flat_map(|(from, all)| all.iter().map(move |edge| (*from, edge)));
        edges
            .filter(|(from, (to, _))| reaches(&graph, to, from))
            .map(|(from, (to, names))| format!("  {} -> {} {names:?}", show(from), show(to)))
            .collect()
    }
}

fn reaches<'a>(graph: &Graph<'a>, from: &'a Names, goal: &Names) -> bool {
    let (mut seen, mut open) = (BTreeSet::from([from]), vec![from]);
    while let Some(at) = open.pop() {
        let next = graph.get(at).into_iter().flat_map(BTreeMap::keys);
        open.extend(next.filter(|next| seen.insert(next)));
    }
    seen.contains(goal)
}

impl Module {
    /// By tokens, which unlike a syntax tree also show what is inside macros.
    fn scan(&mut self, tokens: TokenStream) {
        let tokens: Vec<_> = tokens.into_iter().collect();
        let (mut rest, mut is_public) = (&tokens[..], false);
        while let [first, after @ ..] = rest {
            rest = match (first, after) {
                (TokenTree::Ident(word), [name, TokenTree::Group(_), after @ ..])
                    if word == "mod" && name.to_string() == "tests" =>
                {
                    after
                }
                (TokenTree::Ident(word), [next, ..]) if word == "use" && !is_mark(next, '<') => {
                    let end = after.iter().position(|it| is_mark(it, ';')).unwrap_or(after.len());
                    self.import(&[], &after[..end], is_public);
                    &after[end..]
                }
                (TokenTree::Ident(_), _) => {
                    let (path, after) = split_path(rest);
                    self.mentions.push(path);
                    after
                }
                (TokenTree::Group(group), _) => {
                    self.scan(group.stream());
                    after
                }
                _ => after,
            };
            is_public = match first {
                TokenTree::Ident(word) => word == "pub",
                TokenTree::Group(group) => is_public && group.delimiter() == Delimiter::Parenthesis,
                _ => false,
            };
        }
    }

    fn import(&mut self, prefix: &[String], tree: &[TokenTree], is_public: bool) {
        let (path, rest) = split_path(tree);
        let mut path = [prefix, &path].concat();
        path.pop_if(|last| last == "self");
        if let Some(TokenTree::Group(group)) = rest.last() {
            let list: Vec<_> = group.stream().into_iter().collect();
            let trees = list.split(|it| is_mark(it, ',')).filter(|tree| !tree.is_empty());
            return trees.for_each(|tree| self.import(&path, tree, is_public));
        }
        match rest.last() {
            Some(star) if is_mark(star, '*') => path.push("*".into()),
            alias => {
                let name = alias.map(ToString::to_string).or(path.last().cloned());
                self.imports.extend(name.map(|name| (name, path.clone())));
            }
        }
        if !is_public {
            self.mentions.push(path);
        }
    }
}

fn is_mark(token: &TokenTree, mark: char) -> bool {
    matches!(token, TokenTree::Punct(punct) if punct.as_char() == mark)
}

/// The `a::b::c` that `tokens` start with, and what follows.
fn split_path(mut tokens: &[TokenTree]) -> (Names, &[TokenTree]) {
    let mut path = Vec::new();
    while let [TokenTree::Ident(name), after @ ..] = tokens {
        path.push(name.to_string());
        match after {
            [TokenTree::Punct(one), two, after @ ..]
                if one.as_char() == ':' && one.spacing() == Spacing::Joint && is_mark(two, ':') =>
            {
                tokens = after;
            }
            _ => return (path, after),
        }
    }
    (path, tokens)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn circles(files: &[(&str, &str)]) -> Vec<String> {
        let mut found = Crate::default();
        for (place, source) in files {
            found.add(place.split_terminator('/').map(Into::into).collect(), source).unwrap();
        }
        found.circles()
    }

    const ROOT: (&str, &str) = ("", "mod a; mod b; pub use a::A; pub(crate) use b::{B as Bee};");

    #[test]
    fn a_circle_shows_through_re_exports_and_macros() {
        let a = ("a", "use crate::{Bee}; pub struct A(Bee);");
        let b = ("b", "pub struct B; fn f() { println!(\"{}\", size_of::<super::A>()) }");
        assert_eq!(circles(&[ROOT, a, b]), [r#"  a -> b {"B"}"#, r#"  b -> a {"A"}"#]);
    }

    #[test]
    fn re_exports_tests_and_variables_make_no_circle() {
        let root = ("", "mod a; mod b; pub use a::A; const C: u8 = { let a = 1; a };");
        let a = ("a", "use crate::b; pub struct A(b::B, [u8; crate::C]);");
        let b = ("b", "pub struct B; #[cfg(test)] mod tests { use crate::A; }");
        assert_eq!(circles(&[root, a, b]), [""; 0]);
    }
}
