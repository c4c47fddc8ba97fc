pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8)
pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET libutf8proc)
pkg_check_modules(CURL REQUIRED IMPORTED_TARGET libcurl)
pkg_check_modules(CRYPTO REQUIRED IMPORTED_TARGET libcrypto)
tinyfuse_library(text tinyfuse_support
                 PkgConfig::PCRE2 PkgConfig::UTF8PROC PkgConfig::CURL PkgConfig::CRYPTO)
