//! The macros behind every struct of settings.

use serde::{Deserialize, Deserializer};

/// Defines a struct of settings, with its defaults and a builder method for each field.
///
/// In serde, a missing key takes its default, so a new setting breaks no old file. An unknown key is an error.
macro_rules! settings {
    (
        $(#[$meta:meta])*
        pub struct $name:ident {
            $($(#[$doc:meta])* $field:ident: $type:ty = $default:expr,)*
        }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
        #[serde(default, deny_unknown_fields)]
        #[non_exhaustive]
        pub struct $name {
            $($(#[$doc])* pub $field: $type,)*
        }

        impl $name {
            /// The defaults.
            pub const fn new() -> Self {
                Self { $($field: $default,)* }
            }

            $(
                $(#[$doc])*
                #[must_use]
                pub const fn $field(mut self, $field: $type) -> Self {
                    self.$field = $field;
                    self
                }
            )*
        }

        impl Default for $name {
            fn default() -> Self {
                Self::new()
            }
        }
    };
}
pub(crate) use settings;

/// The settings of one of cubestep's rules, which know which of them the program has set.
///
/// A setting is *set* if its builder method was called, if serde read its key, or if it differs from
/// its default.
pub(super) trait RuleSettings: Sized {
    /// The name of each setting.
    const NAMES: &'static [&'static str];

    fn is_set(&self, name: &str) -> bool;

    /// These settings, with the values of `parent` for those that are not set. All count as set.
    fn inheriting(&self, parent: &Self) -> Self;

    /// These settings, with `name` at its default and not set.
    fn without(&self, name: &str) -> Self;
}

/// The bit for `name` in a mask with a bit for each of `names`.
pub(super) const fn bit(names: &[&str], name: &str) -> u32 {
    let mut index = 0;
    while !names[index].eq_ignore_ascii_case(name) {
        index += 1;
    }
    1 << index
}

/// Reads a key that is present. Unlike `Option`'s own form, this hands `null` to the setting's type.
pub(super) fn present<'de, T: Deserialize<'de>, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    T::deserialize(deserializer).map(Some)
}

/// [`settings`] for a rule. It also implements [`RuleSettings`].
///
/// Text formats such as JSON get only the settings that are set. Settings that own memory begin with
/// `@with [] []`, and are neither `Copy` nor built in a `const`.
macro_rules! rule_settings {
    (
        @with [$($copy:ident)?] [$($const:tt)?]
        $(#[$meta:meta])*
        pub struct $name:ident {
            $($(#[$doc:meta])* $field:ident: $type:ty = $default:expr,)*
        }
    ) => {
        $(#[$meta])*
        #[derive(Clone, $($copy)?)]
        pub struct $name {
            $($(#[$doc])* pub $field: $type,)*
            /// A bit for each setting that a builder method or serde has set.
            given: u32,
        }

        const _: () = {
            use serde::ser::SerializeStruct;

            use $crate::rules::settings::{RuleSettings, bit, present};

            impl $name {
                /// The defaults, with no setting set. A group inherits the settings that it leaves so.
                pub const fn new() -> Self {
                    Self { $($field: $default,)* given: 0 }
                }

                $crate::rules::settings::rule_settings!(
                    @builders [$($const)?] $($(#[$doc])* $field: $type,)*
                );
            }

            impl Default for $name {
                fn default() -> Self {
                    Self::new()
                }
            }

            impl PartialEq for $name {
                fn eq(&self, other: &Self) -> bool {
                    $(self.$field == other.$field)&&*
                }
            }

            impl std::fmt::Debug for $name {
                fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                    f.debug_struct(stringify!($name))
                        $(.field(stringify!($field), &self.$field))*
                        .finish()
                }
            }

            #[allow(clippy::clone_on_copy, reason = "some settings are not `Copy`")]
            impl RuleSettings for $name {
                const NAMES: &'static [&'static str] = &[$(stringify!($field)),*];

                fn is_set(&self, name: &str) -> bool {
                    let differs = match name {
                        $(stringify!($field) => self.$field != Self::new().$field,)*
                        _ => return false,
                    };
                    differs || self.given & bit(Self::NAMES, name) != 0
                }

                fn inheriting(&self, parent: &Self) -> Self {
                    let source = |name| if self.is_set(name) { self } else { parent };
                    Self { $($field: source(stringify!($field)).$field.clone(),)* given: u32::MAX }
                }

                fn without(&self, name: &str) -> Self {
                    let defaults = Self::new();
                    let source = |field| if field == name { &defaults } else { self };
                    let given = self.given & !bit(Self::NAMES, name);
                    Self { $($field: source(stringify!($field)).$field.clone(),)* given }
                }
            }

            impl serde::Serialize for $name {
                fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                    // A binary format may have no keys, and so no way to leave a setting out.
                    let is_text = serializer.is_human_readable();
                    let is_written = |name: &str| !is_text || self.is_set(name);
                    let count = Self::NAMES.iter().filter(|name| is_written(name)).count();
                    let mut fields = serializer.serialize_struct(stringify!($name), count)?;
                    $(if is_written(stringify!($field)) {
                        fields.serialize_field(stringify!($field), &self.$field)?;
                    })*
                    fields.end()
                }
            }

            #[derive(serde::Deserialize)]
            #[serde(deny_unknown_fields, expecting = "a rule's settings")]
            struct Keys {
                $(#[serde(default, deserialize_with = "present")] $field: Option<$type>,)*
            }

            impl<'de> serde::Deserialize<'de> for $name {
                fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                    let keys = Keys::deserialize(deserializer)?;
                    let mut settings = Self::new();
                    $(if let Some(value) = keys.$field {
                        settings = settings.$field(value);
                    })*
                    Ok(settings)
                }
            }
        };
    };
    (@builders $const:tt $($(#[$doc:meta])* $field:ident: $type:ty,)*) => {
        $($crate::rules::settings::rule_settings!(@builder $const $(#[$doc])* $field: $type);)*
    };
    (@builder [$($const:tt)?] $(#[$doc:meta])* $field:ident: $type:ty) => {
        $(#[$doc])*
        #[must_use]
        pub $($const)? fn $field(mut self, $field: $type) -> Self {
            self.$field = $field;
            self.given |= const { bit(<Self as RuleSettings>::NAMES, stringify!($field)) };
            self
        }
    };
    ($($settings:tt)*) => {
        $crate::rules::settings::rule_settings!(@with [Copy] [const] $($settings)*);
    };
}
pub(super) use rule_settings;
