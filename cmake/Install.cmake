include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/warpwire)
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(warpwire_cli PROPERTIES INSTALL_RPATH "$ORIGIN/${bin_to_lib}")

if(SKBUILD)
  # A wheel cannot hold symbolic links.
  set_target_properties(warpwire PROPERTIES VERSION ${PROJECT_VERSION_MAJOR})
  set(no_links LIBRARY NAMELINK_SKIP)
endif()

install(TARGETS warpwire EXPORT warpwire_targets ${no_links})
install(TARGETS warpwire_cli)
install(DIRECTORY include/warpwire TYPE INCLUDE)
# The library's own dependencies are private, so the exported target is the whole package.
install(EXPORT warpwire_targets NAMESPACE warpwire:: FILE warpwireConfig.cmake DESTINATION ${package_folder})
write_basic_package_version_file(${PROJECT_BINARY_DIR}/warpwireConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/warpwireConfigVersion.cmake DESTINATION ${package_folder})
