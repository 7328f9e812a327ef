"""The models that ship with stagecast. The framework knows them only by the import paths in config."""
